"""The placement pass: jobs take their turns, and each starts as much work as it may.

A job that could be served but is not stakes a claim, which keeps the jobs behind it off the nodes that it may use and
makes them give way there. `turns` sets the order, `claims` allows backfill, and `preemption` says who gives way.
"""

import heapq

from packhorse.model.slots import gpus_in
from packhorse.model.spec.states import GroupOperator, JobState, JobType, Mode, Preemption, TaskState, Unit
from packhorse.scheduler.admission import filters
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.events import Filter
from packhorse.scheduler.execution import leases, lifecycle, node_exclusion, node_stages, tasks
from packhorse.scheduler.placement import balance, needs, preemption
from packhorse.scheduler.placement.backfill import Claim, Claims
from packhorse.scheduler.placement.node_selection import Offers, Pick, kinds_used
from packhorse.scheduler.placement.ordering import Order, Round, Turn, line_of
from packhorse.scheduler.requirements import Line, Selector
from packhorse.scheduler.resources import allocation, limits
from packhorse.scheduler.state import Job, Node, Task

PASS_BUDGET = 2000
"""The most jobs and leases that one batch handles, so that a long queue never delays a heartbeat."""


def place(cluster: Cluster) -> None:
    """Run passes until nothing more moves or the budget is spent, in which case the cluster stays dirty."""
    budget = PASS_BUDGET
    while cluster.dirty and budget > 0:
        if balance.is_due(cluster):
            balance.share_out(cluster)
            lifecycle.settle(cluster)
        budget = _pass(cluster, budget)


def _pass(cluster: Cluster, budget: int) -> int:
    queue, touched = cluster.queue, cluster.touched
    cluster.touched, cluster.dirty = {}, False
    cluster.passes += 1
    for job in touched.values():
        if job.spec.type is JobType.ADMIN and not needs.blocked_by(cluster, job):
            _serve_admin_job(cluster, job)
            lifecycle.settle(cluster)
        _file(cluster, job)
    # A job that holds nothing is reached through its line.
    restless = {job.id for job in touched.values() if job.holdings or job.changed_holdings}
    listed = restless.union(rank[-1] for rank in queue.fronts())
    restless |= listed & cluster.idlers.keys()
    order, claims, index, pruned = Order(cluster), Claims(cluster), 0, False
    turns = [order.turn(cluster.jobs[job_id]) for job_id in listed]
    heapq.heapify(turns)
    # Jobs that have just had their minimum must be given their shares before anyone takes the rest.
    while turns and budget > 0 and not (turns[0].round is not Round.MINIMUM and balance.is_due(cluster)):
        turn, index = heapq.heappop(turns), index + 1
        job = cluster.jobs[turn.job_id]
        line = queue.shape_of(job.id)
        if job.id in restless or not claims.rule_out(job, line.needs if line else ()):
            held_before, opened_before = job.held, cluster.leases_opened
            _serve(cluster, job, turn, claims, budget, index)
            budget -= cluster.leases_opened - opened_before + (job.held != held_before)
            lifecycle.settle(cluster)
            lacking = _file(cluster, job)
            if lacking and all(need.total > turn.cap for need in lacking.needs):  # Only its turn's cap stopped it.
                heapq.heappush(turns, order.turn(job, after=turn))
            elif lacking and (claim := _stake(cluster, job, lacking, turn, claims)) and claims.is_new(claim):
                for idler in _idlers_in_the_way(cluster, claim, listed):
                    if (its_turn := order.turn(idler)) > turn:
                        listed.add(idler.id)
                        restless.add(idler.id)
                        heapq.heappush(turns, its_turn)
        looking = claims and claims.look_further
        follower = line and (looking or queue.shape_of(job.id) != line) and queue.behind(job.rank, line)
        if follower and follower[-1] not in listed:
            listed.add(follower[-1])
            heapq.heappush(turns, order.turn(cluster.jobs[follower[-1]]))
        if claims.cover_all_cores and not (looking or pruned):
            turns = sorted(
                each for each in turns if each.job_id in restless or cluster.jobs[each.job_id].unit is Unit.GPU
            )
            pruned = True
    claims.remember()
    if turns or budget <= 0:
        cluster.touched, cluster.dirty = touched | cluster.touched, True
    return budget


def _stake(cluster: Cluster, job: Job, line: Line, turn: Turn, claims: Claims) -> Claim | None:
    if turn.round is Round.REST and cluster.settings.mode is not Mode.QUEUED and not job.blocks_queue:
        return None
    _insist(cluster, claim := claims.stake(job, line, turn), claims)
    return claim


def _idlers_in_the_way(cluster: Cluster, claim: Claim, listed: set[int]) -> list[Job]:
    """A job that wants nothing is in no line, and its next event may be a week away."""
    unlisted = (job for job in cluster.idlers.values() if job.id not in listed)
    return [job for job in unlisted if preemption.floor(cluster, job, claim.job, claim.turn) < job.held]


def _file(cluster: Cluster, job: Job) -> Line | None:
    cluster.queue.file(job.rank, line := line_of(cluster, job, needs.of(cluster, job)))
    return line


def _insist(cluster: Cluster, claim: Claim | None, claims: Claims) -> None:
    if claim is None or preemption.manner(cluster) is not Preemption.IMMEDIATE:
        return

    kinds = {*kinds_used(claim.job), *[True] * claim.need.takes_gpus}
    cap = min(claim.turn.cap, limits.headroom(cluster, claim.job, {}))

    def is_its_own(node: Node) -> bool:
        """What was freed on a node that an earlier job has claimed would go to that one."""
        return node.usable and all(claims.first_on(node, gpus) in (claim, None) for gpus in kinds)

    if preemption.strike(cluster, claim.job, claim.need, claim.turn._replace(cap=cap), is_its_own):
        claim.starts_at, claim.imminent = cluster.now, True
    lifecycle.settle(cluster)


def _serve(cluster: Cluster, job: Job, turn: Turn, claims: Claims, budget: int, index: int) -> None:
    if job.state is JobState.QUEUED and not job.ending and filters.is_undecided(cluster, job):
        job.changed_holdings.clear()  # They are looked at again when it starts.
        return
    floor = 0
    selectors = [] if needs.blocked_by(cluster, job) else needs.selectors(cluster, job)
    for selector in selectors:
        _make_way(cluster, job, selector, claims)
        offers = Offers(cluster, job, selector, claims)
        if job.spec.single_node and job.ready:
            offers.confine(job.task(job.ready[0]), needs.preferences(cluster, job, job.task(job.ready[0]), selector))
        elif job.spec.single_node:
            offers.confine(None, [selector])
        cap = min(turn.cap, limits.headroom(cluster, job, claims.charges))
        filtered = job.state is JobState.RUNNING and filters.programs(cluster, job, Filter.ACTIVATION)
        allowed = min(cap, max(job.held, job.minimum, job.approved_units)) if filtered else cap
        if job.held >= job.minimum or (job.minimum <= allowed and offers.reach(job.minimum)):
            _start_work(cluster, job, offers, selector, max(allowed, job.held), budget)
            if job.busy or job.spec.run_until_canceled:
                if job.held < job.minimum:
                    _take(cluster, job, offers.free_units(job.minimum - job.held))
                floor = max(job.minimum, 0 if cluster.settings.shrink else min(job.held, job.maximum))
        if not job.backfilled and claims and _has_passed_a_claim(cluster, job, claims):
            job.backfilled = True
            cluster.note(job, "Backfilled")
            cluster.save_job(job)
        if filtered:
            _ask_to_grow(cluster, job, offers, cap, index)
        if job.held and job.state is JobState.QUEUED:
            job.chosen_group = selector.groups[0] if job.spec.node_group_op is GroupOperator.UNIFORM else None
            if not filters.ask_activation(cluster, job, job.held, index):
                lifecycle.start(cluster, job)
            break
    # A job that can do nothing keeps nothing, so two jobs never wait for each other's idle cores.
    node_stages.shrink(cluster, job, floor)
    _return_idle_gpus(cluster, job)
    node_stages.follow_up(cluster, job)
    allocation.index_job(cluster, job)


def _serve_admin_job(cluster: Cluster, job: Job) -> None:
    """Start every task on its one required node, whatever else that node does."""
    if job.state is JobState.QUEUED:
        lifecycle.start(cluster, job)
    while job.ready:
        task = job.task(job.ready[0])
        (name,) = task.spec.required_nodes
        node = cluster.nodes.get(name)
        if not (node and node.connected):
            tasks.set_fate(cluster, job, task, TaskState.FAILED, f"{name} is not connected.")
        elif node.user not in ("", job.run_as):
            tasks.set_fate(cluster, job, task, TaskState.FAILED, f"{name} is kept for {node.user}.")
        else:
            leases.open_lease(cluster, job, task, {name: []})
        tasks.settle(cluster, job)


def _make_way(cluster: Cluster, job: Job, selector: Selector, claims: Claims) -> None:
    node_stages.shrink(cluster, job, 0, lambda node: bool(node.offline or selector.why_not(node)))
    if job.ready:
        _return_idle_gpus(cluster, job)
    if claims.charges and job.spec.preemptable:
        node_stages.shrink(cluster, job, max(job.minimum, limits.headroom(cluster, job, claims.charges)))
    claimed: dict[Claim, set[str]] = {}
    for name in job.idle_holdings if claims else ():
        node = cluster.nodes[name]
        for gpus in kinds_used(job):
            if claim := claims.against(job, node, gpus):
                claimed.setdefault(claim, set()).add(name)
    for claim, names in claimed.items():
        floor = preemption.floor(cluster, job, claim.job, claim.turn)
        node_stages.shrink(cluster, job, floor, lambda node, names=names: node.name in names)  # type: ignore[misc]


def _return_idle_gpus(cluster: Cluster, job: Job) -> None:
    """A GPU that was taken beside cores belongs to one run."""
    for holding in list(job.idle_holdings.values()) if job.takes_gpus and job.unit in (Unit.CORE, Unit.SOCKET) else ():
        if not holding.chore and (idle := gpus_in(holding.idle)):
            allocation.give_back(cluster, job, holding, [~gpu for gpu in idle])


def _start_work(cluster: Cluster, job: Job, offers: Offers, selector: Selector, cap: int, budget: int) -> None:
    misses = 0  # The tasks that did not fit stay at the front of `ready`, so this is also the position in it.
    while misses < min(len(job.ready), needs.LOOK_AHEAD) and budget > 0:
        if (room := min(needs.room(cluster, job), cap - job.busy)) <= 0:
            return
        task = job.task(job.ready[misses])
        choices = needs.preferences(cluster, job, task, selector)
        if choices == [selector] and (renewed := _renew(cluster, job, task, offers, min(room, budget))):
            budget -= renewed
        elif pick := next(filter(None, (offers.pick(task, room, choice) for choice in choices)), None):
            _take(cluster, job, pick)
            cores = {name: [core for unit in units for core in unit] for name, units in pick.items()}
            # On the node where the next sub-task failed, another goes first, unless the job has no other node.
            avoided = node_exclusion.failed_on(task) in choices[0].excluded
            fresh = bool(task.ledger.retries) and (avoided or node_exclusion.failed_on(task) not in cores)
            leases.open_lease(cluster, job, task, cores, fresh=fresh)
            budget -= 1
        elif offers.exhausted():
            return
        else:
            misses += 1
        tasks.settle(cluster, job)


def _renew(cluster: Cluster, job: Job, task: Task, offers: Offers, most: int) -> int:
    """The common case, without the search: runs of one unit go straight onto the job's own idle units."""
    spec = task.spec
    if spec.unit_range != (1, 1) or spec.runs_alone or spec.gpus or task.ledger.retries or job.spec.layout:
        return 0
    opened = 0
    for name, unit in offers.idle_units():
        if opened == most or not task.has_work:
            break
        leases.open_lease(cluster, job, task, {name: list(unit)})
        opened += 1
    return opened


def _take(cluster: Cluster, job: Job, pick: Pick) -> None:
    for name, units in pick.items():
        node = cluster.nodes[name]
        if free := [core for unit in units for core in unit if core in node.free]:
            gated = job.state is JobState.QUEUED and bool(filters.programs(cluster, job, Filter.ACTIVATION))
            allocation.grant(cluster, job, node, free, gated=gated)


def _has_passed_a_claim(cluster: Cluster, job: Job, claims: Claims) -> bool:
    grown = (cluster.nodes[name] for name, each in job.changed_holdings.items() if len(each.cores) > each.announced)
    return bool(job.spec.runtime) and any(claims.first_on(node, job.unit is Unit.GPU) for node in grown)


def _ask_to_grow(cluster: Cluster, job: Job, offers: Offers, cap: int, index: int) -> None:
    job.approved_units = 0
    more = min(cap, balance.demand(job), job.busy + needs.room(cluster, job)) - job.held
    if (
        more > 0
        and not filters.is_undecided(cluster, job)
        and (count := sum(map(len, offers.free_units(more).values())))
    ):
        filters.ask_activation(cluster, job, count, index)

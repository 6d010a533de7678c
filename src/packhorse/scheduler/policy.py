"""Who gets resources: jobs in order of priority, then of submission, each as much as it can use.

A job that could be served but is not claims the nodes that it may use, and no job behind it takes a free core there.
The jobs behind it also give back what they hold above their minimum as their runs end; if their priority is lower,
they give back that too. A job that the cluster cannot serve at all claims nothing, and so blocks nobody.
"""

import heapq

from packhorse.model.grammar import show_moment
from packhorse.model.states import GroupOperator, JobState, JobType, TaskState
from packhorse.scheduler import (
    allocation,
    leases,
    lifecycle,
    membership,
    placement,
    precedence,
    reservations,
    suspects,
    tasks,
)
from packhorse.scheduler.placement import Offers, Pick
from packhorse.scheduler.state import Alarm, Cluster, Job, Need, Node, Selector, Task

PASS_BUDGET = 2000
"""The most jobs and leases that one batch handles, so that a long queue never delays a heartbeat."""
LOOK_AHEAD = 32
"""How many of a job's tasks may fail to fit before the rest wait too."""

_UNRESTRICTED = Selector()


class Claims:
    def __init__(self) -> None:
        self._claims: list[tuple[Job, Need]] = []
        self.cover_everything = False

    def __bool__(self) -> bool:
        return bool(self._claims)

    def stake(self, cluster: Cluster, job: Job, needs: tuple[Need, ...]) -> None:
        need = next((need for need in needs if placement.is_possible(cluster, need)), None)
        if need and not self.cover_everything:
            self._claims.append((job, need))
            self.cover_everything = need.selector == _UNRESTRICTED and not need.required

    def holder(self, node: Node) -> Job | None:
        """The first job that has claimed the node, which is also the one of the highest priority."""
        for job, need in self._claims:
            if node.name in need.required if need.required else not need.selector.why_not(node):
                return job
        return None

    def on(self, node: Node) -> bool:
        return self.holder(node) is not None


def place(cluster: Cluster) -> None:
    """Run passes until nothing more moves or the budget is spent, in which case the cluster stays dirty."""
    budget = PASS_BUDGET
    while cluster.dirty and budget > 0:
        budget = _pass(cluster, budget)


def _pass(cluster: Cluster, budget: int) -> int:
    queue, touched = cluster.queue, cluster.touched
    cluster.touched, cluster.dirty = {}, False
    for job in touched.values():
        if job.spec.type is JobType.ADMIN and _may_run(cluster, job):
            _serve_admin_job(cluster, job)
            lifecycle.settle(cluster)
        queue.file(job.rank, needs(cluster, job) or None)
    # A job that holds nothing is reached through its line.
    turns = queue.fronts() + [job.rank for job in touched.values() if job.holdings or job.changed_holdings]
    heapq.heapify(turns)
    claims, served = Claims(), set()
    while turns and budget > 0:
        rank = heapq.heappop(turns)
        job = cluster.jobs[rank[-1]]
        if job.id in served or (claims.cover_everything and job.id not in touched):
            continue
        served.add(job.id)
        line, held_before, opened_before = queue.shape_of(job.id), job.held, cluster.leases_opened
        _serve(cluster, job, claims, budget)
        lifecycle.settle(cluster)
        budget -= cluster.leases_opened - opened_before + (job.held != held_before)
        wanted = needs(cluster, job)
        queue.file(rank, wanted or None)
        claims.stake(cluster, job, wanted)
        if line and wanted != line and (follower := queue.behind(rank, line)):
            heapq.heappush(turns, follower)
    if budget <= 0:
        cluster.touched, cluster.dirty = touched | cluster.touched, True
    return budget


def needs(cluster: Cluster, job: Job) -> tuple[Need, ...]:
    """The distinct things that the job could use next."""
    if not _may_run(cluster, job) or job.spec.type is JobType.ADMIN:
        return ()
    room, found = _room(cluster, job), dict[Need, None]()
    upcoming = [job.task(task_id) for task_id in job.ready[:LOOK_AHEAD]]
    for selector in _selectors(cluster, job):
        for task in (task for task in upcoming if task.spec.unit_range[0] <= room):
            avoid = "" if suspects.has_fresh(task) else _node_to_avoid(cluster, job, task, selector)
            narrowed = selector.without([avoid] if avoid else ())
            found[placement.need_for(job.spec, task.spec, narrowed, job.unit, job.minimum, job.busy)] = None
        if not upcoming and job.spec.run_until_canceled and job.held < job.minimum:
            found[placement.need_for(job.spec, None, selector, job.unit, job.minimum)] = None
    return tuple(found)


def _selectors(cluster: Cluster, job: Job) -> list[Selector]:
    """The job's choices of nodes, without those that it has benched unless it cannot do without them."""

    def sparing(selector: Selector) -> Selector:
        narrowed, task = selector.without(job.benched_nodes), job.task(job.ready[0]).spec if job.ready else None
        need = placement.need_for(job.spec, task, narrowed, job.unit, job.minimum)
        return narrowed if placement.is_possible(cluster, need) else selector

    choices = Selector.choices(job)
    if cluster.reservations:
        choices = [reservations.narrow(cluster, job, selector) for selector in choices]
    return list(map(sparing, choices)) if job.benched_nodes else choices


def _node_to_avoid(cluster: Cluster, job: Job, task: Task, selector: Selector) -> str:
    """Where the task's next sub-task last failed, provided that the job can do without that node."""
    if not (node := suspects.failed_on(task)):
        return ""
    elsewhere = placement.need_for(job.spec, task.spec, selector.without([node]), job.unit, job.minimum)
    return node if placement.is_possible(cluster, elsewhere) else ""


def _may_run(cluster: Cluster, job: Job) -> bool:
    waiting = job.ending or job.awaited_jobs or (Alarm.HOLD, job.id) in cluster.timers
    deferred = precedence.is_throttled(cluster, job) or reservations.awaited(cluster, job)
    return job.submitted and not (waiting or deferred or cluster.suspended)


def _room(cluster: Cluster, job: Job) -> int:
    frozen = job.state is JobState.RUNNING and not cluster.settings.grow
    return max(min(job.held, job.maximum) if frozen else job.maximum, job.minimum) - job.busy


def _serve(cluster: Cluster, job: Job, claims: Claims, budget: int) -> None:
    floor = 0
    for selector in _selectors(cluster, job) if _may_run(cluster, job) else ():
        _make_way(cluster, job, selector, claims)
        offers = Offers(cluster, job, selector, claims.on)
        if job.spec.single_node:
            offers.confine(avoid=_node_to_avoid(cluster, job, job.task(job.ready[0]), selector) if job.ready else "")
        if job.held >= job.minimum or offers.reach(job.minimum):
            _start_work(cluster, job, offers, selector, budget)
            if job.busy or job.spec.run_until_canceled:
                if job.held < job.minimum:
                    _take(cluster, job, offers.free_units(job.minimum - job.held))
                floor = max(job.minimum, 0 if cluster.settings.shrink else min(job.held, job.maximum))
        if job.held and job.state is JobState.QUEUED:
            job.chosen_group = selector.groups[0] if job.spec.node_group_op is GroupOperator.UNIFORM else None
            lifecycle.start(cluster, job)
            break
    # A job that can do nothing keeps nothing, so two jobs never wait for each other's idle cores.
    membership.shrink(cluster, job, floor)
    membership.follow_up(cluster, job)


def _serve_admin_job(cluster: Cluster, job: Job) -> None:
    """Start every task on its one required node, whatever else that node does."""
    if job.state is JobState.QUEUED:
        lifecycle.start(cluster, job)
    while job.ready:
        task = job.task(job.ready[0])
        (name,) = task.spec.required_nodes
        if name in cluster.nodes and cluster.nodes[name].connected:
            leases.open_lease(cluster, job, task, {name: []})
        else:
            tasks.set_fate(cluster, job, task, TaskState.FAILED, f"{name} is not connected.")
        tasks.settle(cluster, job)


def _make_way(cluster: Cluster, job: Job, selector: Selector, claims: Claims) -> None:
    def must_leave(node: Node) -> bool:
        holder = None if job.spec.run_until_canceled else claims.holder(node)
        return bool(node.offline or selector.why_not(node) or (holder and holder.spec.priority > job.spec.priority))

    membership.shrink(cluster, job, 0, must_leave)
    if claims and cluster.settings.shrink:
        membership.shrink(cluster, job, job.minimum, claims.on)


def _start_work(cluster: Cluster, job: Job, offers: Offers, selector: Selector, budget: int) -> None:
    misses = 0  # The tasks that did not fit stay at the front of `ready`, so this is also the position in it.
    while misses < min(len(job.ready), LOOK_AHEAD) and budget > 0 and (room := _room(cluster, job)) > 0:
        task = job.task(job.ready[misses])
        budget -= _renew(cluster, job, task, offers, min(room, budget))
        if not task.has_work or budget <= 0 or (room := _room(cluster, job)) <= 0:
            tasks.settle(cluster, job)
            continue
        avoid = _node_to_avoid(cluster, job, task, selector)
        pick = offers.pick(task, room, avoid)
        if avoid and not pick and suspects.has_fresh(task):
            pick = offers.pick(task, room)
        if pick:
            _take(cluster, job, pick)
            cores = {name: [core for unit in units for core in unit] for name, units in pick.items()}
            fresh = avoid in cores or bool(task.ledger.retries and suspects.failed_on(task) not in cores)
            leases.open_lease(cluster, job, task, cores, fresh=fresh)
            tasks.settle(cluster, job)
            budget -= 1
        elif offers.exhausted():
            return
        else:
            misses += 1


def _renew(cluster: Cluster, job: Job, task: Task, offers: Offers, most: int) -> int:
    """The common case, without the search: runs of one unit go straight onto the job's own idle units."""
    if task.spec.unit_range != (1, 1) or task.spec.runs_alone or task.ledger.retries or job.spec.layout:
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
            allocation.grant(cluster, job, node, free)


def explain(cluster: Cluster, job: Job) -> str:
    """Why the job waits, by the same tests that a pass applies. Empty if it does not."""
    if cluster.suspended:
        return "The cluster is stopping."
    if job.spec.hold_until and (Alarm.HOLD, job.id) in cluster.timers:
        return f"It is held until {show_moment(job.spec.hold_until)}."
    if job.awaited_jobs:
        return " ".join(precedence.explain(cluster, job, parent) for parent in job.awaited_jobs[:5])
    if job.element and precedence.is_throttled(cluster, job):
        return f"Its array may run only {job.element.limit} at a time."
    if reserved := reservations.awaited(cluster, job):
        return f"Its reservation {reserved.name} begins at {show_moment(reserved.terms.start_time)}."
    wanted = needs(cluster, job)
    if not wanted:
        return _explain_pause(cluster, job)
    need = next((need for need in wanted if placement.is_possible(cluster, need)), wanted[0])
    selector = need.selector
    if lack := placement.shortfall(need, cluster.nodes.values(), lambda node: placement.why_not_now(selector, node)):
        failures = (f" Node Preparation failed on {name}: {error}" for name, error in job.unprepared_nodes.items())
        return lack + next(failures, "")
    claims = Claims()
    for rank in sorted(cluster.queue.fronts()):
        if rank < job.rank:
            claims.stake(cluster, cluster.jobs[rank[-1]], cluster.queue.shape_of(rank[-1]) or ())
    candidates = (node for node in cluster.nodes.values() if not selector.why_not(node))
    if ahead := next(filter(None, map(claims.holder, candidates)), None):
        cause = "has a higher priority" if ahead.spec.priority > job.spec.priority else "was submitted earlier"
        return f"Job {ahead.id} {cause} and is waiting for the same nodes."
    alone = " on nodes of its own" if need.alone else " on one node" if need.together > 1 else ""
    if need.selector.mb_per_unit:
        alone += f" with {need.selector.mb_per_unit:,} MB each"
    if need.selector.mb_per_node:
        alone += f" and {need.selector.mb_per_node:,} MB on each node"
    if need.layout and need.total > 1:
        alone += f" for {placement.describe(need.layout)}"
    if shunned := sorted(need.selector.excluded - Selector.choices(job)[0].excluded):
        alone += f", away from {', '.join(shunned)} where it has failed"
    free = placement.free_count(cluster, selector, need.unit)
    return f"It needs {need.unit.amount(need.total - job.busy)}{alone}; other work leaves {free} free."


def _explain_pause(cluster: Cluster, job: Job) -> str:
    for run in filter(None, (job.hook, *(holding.hook for holding in job.holdings.values()))):
        return f"It waits for {run.command.hook}" + ("." if run is job.hook else f" on {run.host}.")
    for lease in job.leases.values():
        if (Alarm.RESTART, lease.id) in cluster.timers:
            return "Its service keeps exiting, so each restart is delayed."
        if not lease.sent:
            return "It waits for Node Preparation."
    return "It has no task to run, and RunUntilCanceled is set." if job.spec.run_until_canceled and not job.busy else ""

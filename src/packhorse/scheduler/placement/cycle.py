"""The placement pass: jobs take their turns, and each starts as much work as it may.

A job that could be served but is not gets a backfill reservation, which keeps the jobs behind it off its nodes and
makes them give way there. `ordering` sets the order, `backfill` lets some jobs by, and `preemption` says who gives way.
"""

import heapq
from collections.abc import Callable

from packhorse.model.claims import Claim
from packhorse.model.slots import gpus_in
from packhorse.model.spec.states import GroupOperator, JobState, JobType, Mode, Preemption, TaskState, Unit
from packhorse.scheduler.admission import filters, splitting
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.events import Filter
from packhorse.scheduler.execution import leases, lifecycle, node_exclusion, node_stages, tasks
from packhorse.scheduler.placement import balance, needs, preemption, prefetch, run_times
from packhorse.scheduler.placement.backfill import BackfillReservation, BackfillReservations
from packhorse.scheduler.placement.node_selection import Offers, Pick, kinds_used
from packhorse.scheduler.placement.ordering import Order, PlacementKey, Round, classify
from packhorse.scheduler.requirements import LOOK_AHEAD, QueueClass, Selector
from packhorse.scheduler.resources import allocator, limits
from packhorse.scheduler.state import Job, Node, Task

PASS_BUDGET = 2000
"""The most jobs and leases that one batch handles, so that a long queue never delays a heartbeat."""


def place(cluster: Cluster) -> None:
    """Run passes until nothing more moves or the budget is spent, in which case the cluster stays dirty."""
    budget = PASS_BUDGET
    while cluster.agenda.wants_pass and budget > 0:
        # A job that is ending waits for no turn, so what it frees is there for the whole pass.
        for job in [job for job in cluster.agenda.touched.values() if job.ending and job.allocations]:
            _keep_only(cluster, job, 0)
        lifecycle.settle(cluster)
        if balance.is_due(cluster):
            balance.share_out(cluster)
            lifecycle.settle(cluster)
        budget = _pass(cluster, budget)


def _pass(cluster: Cluster, budget: int) -> int:
    queue, touched = cluster.queue, cluster.agenda.touched
    cluster.agenda.touched, cluster.agenda.dirty = {}, False
    cluster.passes.count += 1
    for job in touched.values():
        if job.spec.type is JobType.ADMIN and not needs.blocked_by(cluster, job):
            if job.ranges:  # Its elements take no turns, so each pass gives the next one a job of its own.
                budget -= splitting.cost(splitting.split_first(cluster, job))
            else:
                _serve_admin_job(cluster, job)
            lifecycle.settle(cluster)
        _file(cluster, job)
    # A job that holds nothing is reached through its queue class.
    restless = {job.id for job in touched.values() if job.allocations or job.footprint.changed}
    listed = restless.union(sort_key[-1] for sort_key in queue.fronts())
    restless |= listed & cluster.holders.idlers.keys()
    order, reserved, index, pruned = Order(cluster), BackfillReservations(cluster), 0, False
    keys = [order.key(cluster.jobs[job_id]) for job_id in listed]
    heapq.heapify(keys)
    # Jobs that have just had their minimum must be given their shares before anyone takes the rest.
    while keys and budget > 0 and not (keys[0].round is not Round.MINIMUM and balance.is_due(cluster)):
        key, index = heapq.heappop(keys), index + 1
        job = cluster.jobs[key.job_id]
        queue_class = queue.class_of(job.id)
        if job.ranges:
            if splitting.is_due(cluster, job):
                # The record is never served. It follows its first element again, as any job in its class does.
                first = splitting.split_first(cluster, job)
                lifecycle.settle(cluster)
                budget -= splitting.cost(first)
                _file(cluster, job)
                _file(cluster, first)
                listed.discard(job.id)
                listed.add(first.id)
                heapq.heappush(keys, order.key(first))
                continue
        elif job.id in restless or not reserved.rule_out(job, queue_class.needs if queue_class else ()):
            state_before, held_before, opened_before = job.state, job.held, cluster.leases_opened
            _serve(cluster, job, key, reserved, budget, index)
            budget -= cluster.leases_opened - opened_before + (job.held != held_before)
            lifecycle.settle(cluster)
            lacking = _file(cluster, job)
            if lacking != queue_class and job.held == held_before:  # A whole class may follow it to another.
                budget -= 1
            if _is_at_rest(cluster, job) and (job.state is state_before or not lacking):
                cluster.agenda.touched.pop(job.id, None)  # Its own turn has touched it, and left nothing for another.
            if lacking and all(need.total > key.cap for need in lacking.needs):  # Only its turn's cap stopped it.
                heapq.heappush(keys, order.key(job, after=key))
            elif lacking and (reservation := _reserve(cluster, job, lacking, key, reserved)):
                for idler in _idlers_in_the_way(cluster, reservation, listed):
                    if (its_key := order.key(idler)) > key:
                        listed.add(idler.id)
                        restless.add(idler.id)
                        heapq.heappush(keys, its_key)
        looking = reserved and reserved.look_further
        if queue_class and (looking or job.ranges or queue.class_of(job.id) != queue_class):
            follower = queue.behind(job.sort_key, queue_class)
            if follower and follower[-1] not in listed:
                listed.add(follower[-1])
                heapq.heappush(keys, order.key(cluster.jobs[follower[-1]]))
        if reserved.cover_all_cores and not (looking or pruned):
            keys = sorted(key for key in keys if key.job_id in restless or cluster.jobs[key.job_id].unit is Unit.GPU)
            pruned = True
    reserved.remember()
    if keys or budget <= 0:
        # The others are filed. To keep them too would make each batch on a long queue dearer than the last.
        unserved = {job.id: job for job in touched.values() if job.id in restless or job.spec.type is JobType.ADMIN}
        cluster.agenda.touched, cluster.agenda.dirty = unserved | cluster.agenda.touched, True
    return budget


def _is_at_rest(cluster: Cluster, job: Job) -> bool:
    """A job with an activation filter may have to ask it about growing, once it has what it was allowed."""
    filtered = filters.programs(cluster, job, Filter.ACTIVATION)
    return not (job.ending or job.footprint.idle or job.footprint.changed or filtered)


def _reserve(
    cluster: Cluster, job: Job, queue_class: QueueClass, key: PlacementKey, reserved: BackfillReservations
) -> BackfillReservation | None:
    """Reserve what the job lacks, and preempt for it. Returns the reservation if the last pass had none like it."""
    if key.round is Round.REST and cluster.settings.mode is not Mode.QUEUED and not job.filter.blocks_queue:
        return None
    reservation = reserved.reserve(job, queue_class, key)
    if reservation and preemption.manner(cluster) is Preemption.IMMEDIATE:
        _insist(cluster, reservation, reserved)
    return reservation if reservation and reserved.is_new(reservation) else None


def _idlers_in_the_way(cluster: Cluster, reservation: BackfillReservation, listed: set[int]) -> list[Job]:
    """A job that wants nothing is in no queue class, and its next event may be a week away."""
    unlisted = (job for job in cluster.holders.idlers.values() if job.id not in listed)
    return [job for job in unlisted if preemption.floor(cluster, job, reservation.job, reservation.key) < job.held]


def _file(cluster: Cluster, job: Job) -> QueueClass | None:
    cluster.queue.file(job.sort_key, queue_class := classify(cluster, job, needs.of(cluster, job)))
    return queue_class


def _insist(cluster: Cluster, reservation: BackfillReservation, reserved: BackfillReservations) -> None:
    kinds = {*kinds_used(reservation.job), True} if reservation.need.takes_gpus else kinds_used(reservation.job)
    cap = min(reservation.key.cap, limits.headroom(cluster, reservation.job, {}))

    def is_its_own(node: Node) -> bool:
        """What was freed on a node that an earlier job has reserved would go to that one."""
        if not node.usable or reservation.has_rival_on(node):
            return False
        return all(reserved.first_on(node, gpus) in (reservation, None) for gpus in kinds)

    if preemption.strike(cluster, reservation.job, reservation.need, reservation.key._replace(cap=cap), is_its_own):
        reservation.starts_at, reservation.imminent = cluster.now, True
    lifecycle.settle(cluster)


def _serve(
    cluster: Cluster, job: Job, key: PlacementKey, reserved: BackfillReservations, budget: int, index: int
) -> None:
    if job.state is JobState.QUEUED and not job.ending and filters.is_undecided(cluster, job):
        job.footprint.changed.clear()  # They are looked at again when it starts.
        return
    if not (job.allocations or job.footprint.changed or cluster.free.cores or cluster.free.gpus):
        return
    floor = job.minimum if job.suspended and not job.ending else 0
    selectors = [] if needs.blocked_by(cluster, job) else needs.selectors(cluster, job)
    for selector in selectors:
        _make_way(cluster, job, selector, reserved)
        offers = Offers(cluster, job, selector, reserved)
        if job.spec.single_node:
            first = job.task(job.graph.ready[0]) if job.graph.ready else None
            offers.confine(first, needs.preferences(cluster, job, first, selector) if first else [selector])
        cap = min(key.cap, limits.headroom(cluster, job, reserved.charges))
        filtered = job.state is JobState.RUNNING and filters.programs(cluster, job, Filter.ACTIVATION)
        allowed = min(cap, max(job.held, job.minimum, job.filter.approved_units)) if filtered else cap
        if job.held >= job.minimum or (job.minimum <= allowed and _can_have_minimum(cluster, job, offers)):
            before = len(job.leases)
            _start_work(cluster, job, offers, selector, max(allowed, job.held), budget)
            if opened := len(job.leases) - before:
                prefetch.line_up(cluster, job, selector, opened, max(0, budget - opened))
            if job.busy or job.spec.run_until_canceled:
                if job.held < job.minimum:
                    _take(cluster, job, _rest_of_minimum(cluster, job, offers) or {})
                floor = max(job.minimum, 0 if cluster.settings.shrink else min(job.held, job.maximum))
        if not job.backfilled and reserved and _has_passed_a_reservation(cluster, job, reserved):
            job.backfilled = True
            cluster.note(job, "Backfilled")
            cluster.save_job(job)
        if filtered:
            _ask_to_grow(cluster, job, offers, cap, index)
        if job.held and job.state is JobState.QUEUED:
            job.chosen_group = selector.groups[0] if job.spec.node_group_op is GroupOperator.UNIFORM else None
            cluster.changes.jobs[job.id] = job  # It may have to wait for the activation filter, with what it holds.
            if job.spec.deadline or job.spec.min_runtime:
                run_times.shorten(cluster, job, reserved)
            if not filters.ask_activation(cluster, job, job.held, index):
                lifecycle.start(cluster, job)
            break
    _keep_only(cluster, job, floor)


def _keep_only(cluster: Cluster, job: Job, floor: int) -> None:
    """A job that can do nothing keeps nothing, so two jobs never wait for each other's idle cores."""
    node_stages.shrink(cluster, job, floor)
    _return_idle_gpus(cluster, job)
    node_stages.follow_up(cluster, job)
    allocator.index_job(cluster, job)


def _serve_admin_job(cluster: Cluster, job: Job) -> None:
    """Start every task on its one required node, whatever else that node does."""
    if job.state is JobState.QUEUED:
        lifecycle.start(cluster, job)
    while job.graph.ready:
        task = job.task(job.graph.ready[0])
        (name,) = task.spec.required_nodes
        node = cluster.nodes.get(name)
        if not (node and node.connected):
            tasks.set_default_state(cluster, job, task, TaskState.FAILED, f"{name} is not connected.")
        elif node.user not in ("", job.run_as):
            tasks.set_default_state(cluster, job, task, TaskState.FAILED, f"{name} is kept for {node.user}.")
        else:
            leases.open_lease(cluster, job, task, {name: []})
        tasks.settle(cluster, job)


def _make_way(cluster: Cluster, job: Job, selector: Selector, reserved: BackfillReservations) -> None:
    node_stages.shrink(cluster, job, 0, lambda node: bool(node.offline or selector.why_not(node)))
    if job.graph.ready:
        _return_idle_gpus(cluster, job)
    if job.charges:
        awaited = reserved.charges if job.spec.preemptable else {}
        node_stages.shrink(cluster, job, limits.headroom(cluster, job, awaited))
    if not reserved:
        return
    in_the_way: dict[BackfillReservation, set[str]] = {}
    for name in job.footprint.idle:
        node = cluster.nodes[name]
        for gpus in kinds_used(job):
            if reservation := reserved.against(job, node, gpus):
                in_the_way.setdefault(reservation, set()).add(name)
    for reservation, names in in_the_way.items():
        floor = preemption.floor(cluster, job, reservation.job, reservation.key)
        node_stages.shrink(cluster, job, floor, lambda node, names=names: node.name in names)  # type: ignore[misc]


def _return_idle_gpus(cluster: Cluster, job: Job) -> None:
    """A GPU that was taken beside cores belongs to one attempt."""
    if job.graph.takes_gpus and job.unit in (Unit.CORE, Unit.SOCKET):
        for allocation in list(job.footprint.idle.values()):
            if not allocation.node_task and (idle := gpus_in(allocation.idle)):
                allocator.give_back(cluster, job, allocation, [~gpu for gpu in idle])


def _start_work(cluster: Cluster, job: Job, offers: Offers, selector: Selector, cap: int, budget: int) -> None:
    misses = 0  # The tasks that did not fit stay at the front of `ready`, so this is also the position in it.
    while misses < min(len(job.graph.ready), LOOK_AHEAD) and budget > 0:
        if (room := min(needs.room(cluster, job), cap - job.busy)) <= 0:
            return
        task = job.task(job.graph.ready[misses])
        choices = needs.preferences(cluster, job, task, selector)
        if choices == [selector] and (renewed := _renew(cluster, job, task, offers, min(room, budget))):
            budget -= renewed
        elif choices == [selector] and (pick := _in_bulk(cluster, job, task, offers, min(room, budget))):
            _take(cluster, job, pick)  # The next round leases them.
        elif found := _pick(cluster, job, offers, task, choices, room):
            pick, claims = found
            _take(cluster, job, pick)
            slots = {name: [slot for unit in units for slot in unit] for name, units in pick.items()}
            # On the node where the next sub-task failed, another goes first, unless the job has no other node.
            avoided = node_exclusion.failed_on(task) in choices[0].excluded
            fresh = bool(task.ledger.retries) and (avoided or node_exclusion.failed_on(task) not in slots)
            leases.open_lease(cluster, job, task, slots, fresh=fresh, claims=claims)
            budget -= 1
        elif offers.exhausted():
            return
        else:
            misses += 1
        tasks.settle(cluster, job)


def _in_bulk(cluster: Cluster, job: Job, task: Task, offers: Offers, most: int) -> Pick:
    """A free unit for each waiting sub-task of a sweep whose leases hold one each."""
    count = min(most, len(task.ledger.pending))
    if count < 2 or not needs.is_plain(job, task) or not leases.go_singly(task):
        return {}
    return _admitted(cluster, job, offers, offers.free_units, count, 1) or {}


def _renew(cluster: Cluster, job: Job, task: Task, offers: Offers, most: int) -> int:
    """The common case, without the search: attempts of one unit go straight onto the job's own idle units."""
    if not needs.is_plain(job, task):
        return 0
    opened = 0
    for name, unit in offers.idle_units():
        if opened == most or not task.has_work:
            break
        leases.open_lease(cluster, job, task, {name: list(unit)})
        opened += 1
    return opened


def _pick(
    cluster: Cluster, job: Job, offers: Offers, task: Task, choices: list[Selector], room: int
) -> tuple[Pick, dict[str, Claim]] | None:
    def find(units: int) -> Pick | None:
        return next(filter(None, (offers.pick(task, units, choice) for choice in choices)), None)

    pick = _admitted(cluster, job, offers, find, room, task.spec.unit_range[0], choices[0].claim)
    return (pick, offers.claims(pick, choices[0])) if pick else None


def _can_have_minimum(cluster: Cluster, job: Job, offers: Offers) -> bool:
    if not offers.reach(job.minimum):
        return False
    # If one attempt takes all of it, the limits judge the slots that are picked for that.
    is_one_attempt = job.graph.ready and job.task(job.graph.ready[0]).spec.unit_range[0] >= job.minimum
    return bool(is_one_attempt or not cluster.quotas.stated or _rest_of_minimum(cluster, job, offers))


def _rest_of_minimum(cluster: Cluster, job: Job, offers: Offers) -> Pick | None:
    return _admitted(cluster, job, offers, offers.free_units, job.minimum - job.held, job.minimum - job.held)


def _admitted(
    cluster: Cluster,
    job: Job,
    offers: Offers,
    find: Callable[[int], Pick | None],
    most: int,
    least: int,
    claim: Claim | None = None,
) -> Pick | None:
    """What `find` gives for `most` units. If that costs more than a limit allows, the least, on the smallest nodes."""

    def fits(pick: Pick) -> bool:
        return limits.admits(cluster, job, _free_slots(cluster, pick), [claim] * len(pick) if claim else [])

    pick = find(most)
    if not (pick and cluster.quotas.stated) or fits(pick):
        return pick
    offers.prefer_small_nodes()
    pick = find(least)
    return pick if pick and fits(pick) else None


def _free_slots(cluster: Cluster, pick: Pick) -> dict[str, list[int]]:
    by_node = ((cluster.nodes[name], units) for name, units in pick.items())
    free = {node.name: [slot for unit in units for slot in unit if slot in node.free] for node, units in by_node}
    return {name: slots for name, slots in free.items() if slots}


def _take(cluster: Cluster, job: Job, pick: Pick) -> None:
    for name, free in _free_slots(cluster, pick).items():
        gated = job.state is JobState.QUEUED and bool(filters.programs(cluster, job, Filter.ACTIVATION))
        allocator.grant(cluster, job, cluster.nodes[name], free, gated=gated)


def _has_passed_a_reservation(cluster: Cluster, job: Job, reserved: BackfillReservations) -> bool:
    grown = (cluster.nodes[name] for name, each in job.footprint.changed.items() if len(each.slots) > each.announced)
    if not job.least_runtime:
        return False
    if job.state is JobState.QUEUED and any(reserved.on_claims_of(job)):
        return True
    return any(reserved.first_on(node, job.unit is Unit.GPU) for node in grown)


def _ask_to_grow(cluster: Cluster, job: Job, offers: Offers, cap: int, index: int) -> None:
    filters.forget_approval(job)
    more = min(cap, balance.demand(job), job.busy + needs.room(cluster, job)) - job.held
    if more > 0 and not filters.is_undecided(cluster, job) and (free := offers.free_units(more)):
        filters.ask_activation(cluster, job, sum(map(len, free.values())), index)

"""A lease is a few sub-tasks of one task, to be run in turn on slots that their job holds.

A sub-task leaves a lease in one of three ways: with a result, handed back by the node, or with the loss of the node.
Only then can it go out again, and the slots are idle only when the lease is empty and no other waits behind it.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from packhorse.model.claims import Claim
from packhorse.model.protocol.messages import AttemptResult, Desire, Outcome, Report
from packhorse.model.reasons import EndCause
from packhorse.model.records import Disposition, NodeStage, StopRequest, SubtaskRecord
from packhorse.model.slots import width
from packhorse.model.spec.states import JobType, PrologFlag, TaskState, TaskType
from packhorse.scheduler.cluster import Alarm, Cluster
from packhorse.scheduler.execution import desktops, node_exclusion, shared_files, steps, tasks
from packhorse.scheduler.execution.orders import LEASE_SECONDS, start_lease, state_of_lease, stop_delay
from packhorse.scheduler.execution.outcomes import judge
from packhorse.scheduler.resources import accounting, allocator
from packhorse.scheduler.resources.claims import extra_memory_mb
from packhorse.scheduler.state import Job, Lease, NodeAllocation, Task

MAX_LEASE_SIZE = 1000
_RUNS_IN_MEAN = 16
STEADY_SERVICE_SECONDS = 10
FIRST_RESTART_DELAY, LONGEST_RESTART_DELAY = 0.25, 60


def open_lease(
    cluster: Cluster,
    job: Job,
    task: Task,
    slots: dict[str, list[int]],
    *,
    fresh: bool = False,
    ahead: Lease | None = None,
    claims: dict[str, Claim] | None = None,
) -> Lease:
    """Lease the task's next sub-tasks onto slots of its job that are idle, or that the lease `ahead` will pass on.

    The command runs on the first node. With `fresh`, pass over the sub-tasks that last failed there.
    """
    node = next(iter(slots))
    # Steps belong to a whole lease, so one that spans nodes must hold a single attempt.
    size = 1 if len(slots) > 1 or node_exclusion.is_on_trial(task, node) else _size(job, task)
    lease = Lease(
        id=cluster.new_id(),
        job_id=job.id,
        task_id=task.id,
        numbers=_take(job, task, node, size, fresh=fresh),
        node=node,
        slots=slots,
        claims=claims or None,
        job=job,
        task=task,
    )
    attach(cluster, lease, ahead)
    cluster.review_task(job, task)
    # One quick exit restarts at once. From the second on, it is a crash loop.
    if task.crash_streaks and (streak := task.crash_streaks.get(_place(lease), 0)) > 1:
        delay = min(FIRST_RESTART_DELAY * 2 ** min(streak - 2, 16), LONGEST_RESTART_DELAY)
        cluster.timers.set((Alarm.RESTART, lease.id), cluster.now + delay)
    send_if_ready(cluster, lease)
    return lease


def _take(job: Job, task: Task, node: str, size: int, *, fresh: bool) -> list[int]:
    """Placement has claimed memory for the first sub-task that waits. So one that has grown goes alone, in its turn."""
    pending, may_have_grown = task.ledger.pending, job.spec.memory_ceiling and task.ledger.retries
    if may_have_grown and extra_memory_mb(job, task, pending.first()):
        return pending.take(1)
    numbers = node_exclusion.take_fresh(task, node, size) if fresh else pending.take(size)
    if not may_have_grown:
        return numbers
    for grown in [number for number in numbers if extra_memory_mb(job, task, number)]:
        numbers.remove(grown)
        pending.add(grown)
    return numbers or pending.take(1)


def attach(cluster: Cluster, lease: Lease, ahead: Lease | None) -> None:
    if ahead:
        lease.ahead, ahead.behind = ahead, lease
    cluster.leases[lease.id] = lease.job.leases[lease.id] = lease.task.leases[lease.id] = lease
    if lease.task.spec.type.per_node:
        lease.job.allocations[lease.node].node_task = lease
    elif lease.job.spec.type is JobType.BATCH:
        allocator.occupy(cluster, lease)
    if desktops.creates_console(cluster, lease.job, lease.task):
        for name in _occupied(lease):
            lease.job.allocations[name].uses_console = True


def go_singly(task: Task) -> bool:
    return task.mean_seconds >= LEASE_SECONDS or not task.runs_measured or not task.spec.is_rerunnable


def _size(job: Job, task: Task) -> int:
    if go_singly(task):
        return 1
    by_duration = int(LEASE_SECONDS / max(task.mean_seconds, 1e-6))
    by_evidence = 4 * task.runs_measured
    fair_share = len(task.ledger.pending) // (len(task.leases) + 2)  # Leases shrink to the end, so slots end together.
    failures_left = tasks.failure_limit(job, task) - task.failed
    return max(1, min(by_duration, by_evidence, fair_share, failures_left, MAX_LEASE_SIZE))


def send_if_ready(cluster: Cluster, lease: Lease) -> None:
    job, task = lease.job, lease.task
    if lease.sent or (Alarm.RESTART, lease.id) in cluster.timers:
        return
    for name in _occupied(lease):
        stage = job.allocations[name].stage
        if stage is NodeStage.READY or task.spec.type.per_node:
            continue
        if stage is not NodeStage.PROLOG or awaits_prolog(cluster, lease, name):
            allocator.revisit(cluster, job, job.allocations[name])
            return
    if first := shared_files.awaited(cluster, lease):
        first.followers.append(lease)
        return
    if task.spec.type.per_resource:
        task.total += 1
        lease.numbers = [task.total]
    lease.sent = True
    cluster.nodes[lease.node].work[lease.id] = cluster.changes.leases[lease.id] = lease
    if not lease.ahead:
        _begin(cluster, lease)
        task.start_time = task.start_time or cluster.wall
    desktops.open_console(cluster, job, task, lease.node)
    send(cluster, lease)


def _begin(cluster: Cluster, lease: Lease) -> None:
    lease.start_time = cluster.wall
    lease.task.running += 1
    cluster.changes.leases[lease.id] = lease
    cluster.save_task(lease.job, lease.task)


def send(cluster: Cluster, lease: Lease) -> None:
    cluster.send(lease.node, start_lease(cluster, lease, lease.node))
    if lease.job.suspended:
        cluster.send(lease.node, Desire([lease.id], state_of_lease(cluster, lease)))


def awaits_prolog(cluster: Cluster, lease: Lease, node: str) -> bool:
    """As in Slurm, a node on which nothing runs yet has its Prolog only when its first step comes."""
    flags = cluster.settings.prolog_flags
    if lease.job.graph.special or lease.task.spec.awaits_prologs or (flags and PrologFlag.NO_HOLD not in flags):
        return True
    return node == lease.node and not lease.task.spec.allocation_only


def make_ready(cluster: Cluster, job: Job, allocation: NodeAllocation) -> None:
    allocator.set_stage(cluster, job, allocation, NodeStage.READY)
    for lease in list(allocation.leases.values()):
        for step in lease.live_steps.values():
            if share := step.shares.get(allocation.node):
                steps.send(cluster, share)
        send_if_ready(cluster, lease)


def stop(
    cluster: Cluster, lease: Lease, disposition: Disposition | None, *, force: bool = False, only: int | None = None
) -> None:
    """Ask for a lease back. With a disposition, the sub-task that runs is ended too: any, or `only` that one."""
    request = lease.stop_request or StopRequest()
    force = force or request.force
    if disposition and only is not None:
        request = replace(request, dispositions=request.dispositions | {only: disposition}, force=force)
    else:
        # The first cause is the one reported, except that "run again" and "do not" overrule each other.
        earlier = request.disposition
        keep = disposition is None or (earlier and TaskState.QUEUED not in (earlier.state, disposition.state))
        request = replace(request, disposition=earlier if keep else disposition, force=force)
    _request_stop(cluster, lease, request)


def stop_on(cluster: Cluster, allocation: NodeAllocation, disposition: Disposition) -> None:
    """End a job's attempts on one node, apart from those that have been told to end already."""
    for lease in list(allocation.leases.values()):
        if not lease.disposition_of(0):
            stop(cluster, lease, disposition)


def outdate(cluster: Cluster, lease: Lease, disposition: Disposition) -> None:
    """Stop a lease, and count none of its results. Sub-tasks that the user has canceled stay so."""
    request = lease.stop_request or StopRequest()
    kept = {number: each for number, each in request.dispositions.items() if each.state is not TaskState.FINISHED}
    _request_stop(cluster, lease, replace(request, disposition=disposition, dispositions=kept, outdated=True))


def _request_stop(cluster: Cluster, lease: Lease, request: StopRequest) -> None:
    if request == lease.stop_request:
        return
    lease.stop_request = request
    if lease.sent:
        cluster.changes.leases[lease.id] = lease
        cluster.send(lease.node, Desire([lease.id], state_of_lease(cluster, lease)))
        steps.stop_with(cluster, lease)
    else:
        _hand_back(cluster, lease, lease.numbers)
        _close(cluster, lease, None)


def hear(cluster: Cluster, lease: Lease, report: Report) -> None:
    """A lease outlasts its steps, so that its slots are empty, and their epilogs done, when it ends."""
    if report.ended and lease.live_steps and any(steps.shares_of(lease)):
        lease.last_report = report
        steps.stop_with(cluster, lease)
    else:
        take_report(cluster, lease, report)


def take_report(cluster: Cluster, lease: Lease, report: Report) -> None:
    job, task = lease.job, lease.task
    if not report.ended and (report.running not in lease.numbers or (task.confirmed and len(lease.numbers) == 1)):
        return  # It repeats what is known.
    remaining = dict.fromkeys(lease.numbers)
    nodes = " ".join(f"{name} {width(slots)}" for name, slots in lease.slots.items())
    last, measured, seconds = None, 0, 0.0
    results = report.results
    if lease.stop_request and (lease.stop_request.outdated or _is_forewarned(cluster, lease)):
        results = [replace(result, outcome=Outcome.STOPPED) for result in results]
    for result in results:
        if result.number in remaining and result.number != report.running:
            del remaining[result.number]
            last = judge(cluster, lease, result, nodes)
            tasks.record(cluster, job, task, last)
            # The run of an `srun` or `salloc` is always stopped, and takes the exit code of that client.
            by_itself = result.outcome not in (Outcome.STOPPED, Outcome.LOST) or last.end_cause is EndCause.EXIT_CODE
            if last.state is not TaskState.FINISHED and by_itself:
                accounting.count_failed_run(cluster, job, lease.node)
            if result.scripts:
                cluster.note_scripts(job.id, result.scripts, f"for {tasks.label(task, result.number)} on {lease.node}")
            node_exclusion.count(task, lease.node, result, last)
            measured += 1
            seconds += result.seconds
    if measured:
        mean = seconds / measured
        task.mean_seconds = (task.mean_seconds + mean) / 2 if task.runs_measured else mean
        task.runs_measured += measured
        node_exclusion.review(cluster, job, task, lease.node)
    if task.spec.type is TaskType.BASIC:
        _measure_job(job, measured, seconds, handed_back=bool(remaining) and report.ended)
    if task.start_time is None and (measured or not report.ended):  # It waited in line, and might not have begun.
        task.start_time = cluster.wall - seconds
    _hand_back(cluster, lease, (number for number in remaining if number != report.running))
    task.confirmed = True
    cluster.save_task(job, task)
    if report.running is None:
        _close(cluster, lease, last)
    elif len(lease.numbers) > 1:
        task.runs_measured = 0  # The estimate was wrong, so stop prefetching until there is a new one.
        lease.numbers = [report.running]
        cluster.changes.leases[lease.id] = lease
    followers, lease.followers = lease.followers, []
    for follower in followers:
        if follower.id in cluster.leases:
            send_if_ready(cluster, follower)


def _measure_job(job: Job, measured: int, seconds: float, *, handed_back: bool) -> None:
    if handed_back:  # The estimate was wrong, so stop prefetching until there is a new one.
        job.runs_measured = 0
    elif measured:
        job.runs_measured += 1
        job.mean_seconds += (seconds - job.mean_seconds) / min(job.runs_measured, _RUNS_IN_MEAN)


def _is_forewarned(cluster: Cluster, lease: Lease) -> bool:
    """A run that knows of its requeue may save its state and exit before the order to stop has reached its runner."""
    return lease.task.spec.is_rerunnable and stop_delay(cluster, lease) > 0


def lose(cluster: Cluster, lease: Lease, reason: str, known: Iterable[AttemptResult] = ()) -> None:
    """Give up on a lease. The first sub-task without a `known` result counts as started; the rest were prefetched."""
    results = list(lease.last_report.results if lease.last_report else known)
    lease.task.has_lost_run = True
    done = {result.number for result in results}
    first = next((number for number in lease.numbers if number not in done), None)
    if first is not None and not lease.ahead:
        results.append(AttemptResult(first, Outcome.LOST, message=reason))
    take_report(cluster, lease, Report(lease.id, results))


def _hand_back(cluster: Cluster, lease: Lease, numbers: Iterable[int]) -> None:
    job, task = lease.job, lease.task
    for number in numbers:
        disposition = lease.stop_request.dispositions.get(number) if lease.stop_request else None
        if disposition and disposition.state.ended:
            tasks.record(cluster, job, task, disposition.record(task, number))
        elif task.spec.type.per_resource:
            tasks.record(cluster, job, task, SubtaskRecord(job.id, task.id, number, TaskState.CANCELED))
        else:
            task.ledger.pending.add(number)


def _close(cluster: Cluster, lease: Lease, last: SubtaskRecord | None) -> None:
    job, task = lease.job, lease.task
    del cluster.leases[lease.id], job.leases[lease.id], task.leases[lease.id]
    cluster.timers.cancel((Alarm.RESTART, lease.id))
    cluster.save_task(job, task)
    if lease.sent:
        del cluster.nodes[lease.node].work[lease.id]
        cluster.changes.leases[lease.id] = None
        if not lease.ahead:
            task.running -= 1
        steps.end_with(cluster, lease)
    if task.spec.type.per_node:
        _close_node_task(cluster, lease, last)
        return
    for name in _occupied(lease):
        allocator.vacate(cluster, lease, name)
    _leave_line(cluster, lease)
    if task.spec.type is TaskType.BASIC or (lease.stop_request and lease.stop_request.outdated):
        task.confirmed = False
    elif task.spec.type is TaskType.SERVICE and last:
        quick = last.seconds < STEADY_SERVICE_SECONDS
        task.crash_streaks = task.crash_streaks or {}
        task.crash_streaks[_place(lease)] = task.crash_streaks.get(_place(lease), 0) + 1 if quick else 0


def _leave_line(cluster: Cluster, lease: Lease) -> None:
    ahead, behind, lease.ahead, lease.behind = lease.ahead, lease.behind, None, None
    if ahead:
        ahead.behind = behind
    if behind:
        behind.ahead = ahead
        if behind.sent and not ahead:
            _begin(cluster, behind)


def _close_node_task(cluster: Cluster, lease: Lease, last: SubtaskRecord | None) -> None:
    job = lease.job
    allocation = job.allocations[lease.node]
    allocation.node_task = None
    if (last is None or last.state is TaskState.CANCELED) and lease.stop_request is None:
        allocator.save(cluster, job, allocation)  # The cluster failed it, so it is due again.
    elif allocation.stage is NodeStage.RELEASING:
        allocator.wind_up(cluster, job, allocation)
    elif job.ending or (last and last.state is TaskState.FINISHED):
        make_ready(cluster, job, allocation)
    else:
        job.unprepared_nodes[allocation.node] = _failure(last)
        cluster.note(job, f"Node Preparation failed on {allocation.node}")
        cluster.save_job(job)
        for waiting in list(allocation.leases.values()):
            stop(cluster, waiting, None)
        allocator.wind_up(cluster, job, allocation)


def _failure(record: SubtaskRecord | None) -> str:
    if record is None:
        return "It was canceled."
    lines = (record.stderr or record.stdout).decode(errors="replace").replace("\0", "").strip().splitlines()
    return record.error_message + (f" Its last output: {lines[-1][-200:]}" if lines else "")


def _occupied(lease: Lease) -> Iterable[str]:
    return lease.slots if lease.job.spec.type is JobType.BATCH else ()


def _place(lease: Lease) -> tuple[str, int]:
    return lease.node, lease.slots[lease.node][0]

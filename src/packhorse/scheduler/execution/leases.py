"""A lease is a few sub-tasks of one task, to be run in turn on cores that their job holds.

A sub-task leaves a lease in one of three ways: with a result, handed back by the node, or with the loss of the node.
Only then can it go out again, and the cores are idle only when the lease is empty.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from packhorse.model.protocol.messages import Desire, Outcome, Report, Result
from packhorse.model.records import Halt, Stage, SubtaskRecord, Verdict
from packhorse.model.slots import width
from packhorse.model.spec.states import JobType, PrologFlag, TaskState, TaskType
from packhorse.scheduler.cluster import Alarm, Cluster
from packhorse.scheduler.execution import desktops, node_exclusion, shared_files, steps, tasks
from packhorse.scheduler.execution.orders import LEASE_SECONDS, start_lease, state_of_lease
from packhorse.scheduler.execution.outcomes import judge
from packhorse.scheduler.resources import accounting, allocation
from packhorse.scheduler.state import Holding, Job, Lease, Task

MAX_LEASE_SIZE = 1000
STEADY_SERVICE_SECONDS = 10
FIRST_RESTART_DELAY, LONGEST_RESTART_DELAY = 0.25, 60


def open_lease(cluster: Cluster, job: Job, task: Task, cores: dict[str, list[int]], *, fresh: bool = False) -> None:
    """Lease the task's next sub-tasks onto idle cores of its job. The command runs on the first node.

    With `fresh`, pass over the sub-tasks that last failed on that node.
    """
    node = next(iter(cores))
    # Steps belong to a whole lease, so one that spans nodes must hold a single run.
    size = 1 if len(cores) > 1 or node_exclusion.is_on_trial(task, node) else _size(job, task)
    lease = Lease(
        id=cluster.new_id(),
        job_id=job.id,
        task_id=task.id,
        numbers=node_exclusion.take_fresh(task, node, size) if fresh else task.ledger.pending.take(size),
        node=node,
        cores=cores,
        job=job,
        task=task,
    )
    attach(cluster, lease)
    cluster.save_task(job, task)
    # One quick exit restarts at once. From the second on, it is a crash loop.
    if task.crash_streaks and (streak := task.crash_streaks.get(_place(lease), 0)) > 1:
        delay = min(FIRST_RESTART_DELAY * 2 ** min(streak - 2, 16), LONGEST_RESTART_DELAY)
        cluster.timers.set((Alarm.RESTART, lease.id), cluster.now + delay)
    send_if_ready(cluster, lease)


def attach(cluster: Cluster, lease: Lease) -> None:
    cluster.leases[lease.id] = lease.job.leases[lease.id] = lease.task.leases[lease.id] = lease
    if lease.task.spec.type.per_node:
        lease.job.holdings[lease.node].chore = lease
    elif lease.job.spec.type is JobType.BATCH:
        allocation.occupy(cluster, lease)
    for name in _occupied(lease) if desktops.creates_console(cluster, lease.job, lease.task) else ():
        lease.job.holdings[name].uses_console = True


def _size(job: Job, task: Task) -> int:
    if task.mean_seconds >= LEASE_SECONDS or not task.runs_measured or not task.spec.is_rerunnable:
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
    for name in () if task.spec.type.per_node else _occupied(lease):
        stage = job.holdings[name].stage
        if stage is not Stage.READY and (stage is not Stage.PROLOG or awaits_prolog(cluster, lease, name)):
            allocation.revisit(cluster, job, job.holdings[name])
            return
    if first := shared_files.awaited(cluster, lease):
        first.followers.append(lease)
        return
    if task.spec.type.per_resource:
        task.total += 1
        lease.numbers = [task.total]
    lease.sent, lease.start_time = True, cluster.wall
    task.running += 1
    task.start_time = task.start_time or cluster.wall
    cluster.nodes[lease.node].work[lease.id] = cluster.changes.leases[lease.id] = lease
    cluster.save_task(job, task)
    desktops.open_console(cluster, job, task, lease.node)
    send(cluster, lease)


def send(cluster: Cluster, lease: Lease) -> None:
    cluster.send(lease.node, start_lease(cluster, lease, lease.node))


def awaits_prolog(cluster: Cluster, lease: Lease, node: str) -> bool:
    """As in Slurm, a node on which nothing runs yet has its Prolog only when its first step comes."""
    flags = cluster.settings.prolog_flags
    if lease.job.special or lease.task.spec.awaits_prologs or (flags and PrologFlag.NO_HOLD not in flags):
        return True
    return node == lease.node and not lease.task.spec.allocation_only


def make_ready(cluster: Cluster, job: Job, holding: Holding) -> None:
    allocation.set_stage(cluster, job, holding, Stage.READY)
    for lease in list(holding.leases.values()):
        for step in lease.live_steps.values():
            if share := step.shares.get(holding.node):
                steps.send(cluster, share)
        send_if_ready(cluster, lease)


def stop(
    cluster: Cluster, lease: Lease, verdict: Verdict | None, *, force: bool = False, only: int | None = None
) -> None:
    """Ask for a lease back. With a verdict, the sub-task that runs is ended too: any, or `only` that one."""
    halt = lease.halt or Halt()
    force = force or halt.force
    if verdict and only is not None:
        halt = replace(halt, verdicts=halt.verdicts | {only: verdict}, force=force)
    else:
        # The first cause is the one reported, except that "run again" and "do not" overrule each other.
        earlier = halt.verdict
        keep = verdict is None or (earlier and TaskState.QUEUED not in (earlier.state, verdict.state))
        halt = replace(halt, verdict=earlier if keep else verdict, force=force)
    _set_halt(cluster, lease, halt)


def outdate(cluster: Cluster, lease: Lease, verdict: Verdict) -> None:
    """Stop a lease, and count none of its results. Sub-tasks that the user has canceled stay so."""
    halt = lease.halt or Halt()
    kept = {number: each for number, each in halt.verdicts.items() if each.state is not TaskState.FINISHED}
    _set_halt(cluster, lease, replace(halt, verdict=verdict, verdicts=kept, outdated=True))


def _set_halt(cluster: Cluster, lease: Lease, halt: Halt) -> None:
    if halt == lease.halt:
        return
    lease.halt = halt
    if lease.sent:
        cluster.changes.leases[lease.id] = lease
        cluster.send(lease.node, Desire([lease.id], state_of_lease(cluster, lease)))
        steps.stop_with(cluster, lease)
    else:
        _hand_back(cluster, lease, lease.numbers)
        _close(cluster, lease, None)


def hear(cluster: Cluster, lease: Lease, report: Report) -> None:
    """A lease outlasts its steps, so that its cores are empty, and their epilogs done, when it ends."""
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
    nodes = " ".join(f"{name} {width(cores)}" for name, cores in lease.cores.items())
    last, measured, seconds = None, 0, 0.0
    results = report.results
    if lease.halt and lease.halt.outdated:
        results = [replace(result, outcome=Outcome.STOPPED) for result in results]
    for result in results:
        if result.number in remaining and result.number != report.running:
            del remaining[result.number]
            last = judge(cluster, lease, result, nodes)
            tasks.record(cluster, job, task, last)
            if last.state is not TaskState.FINISHED and result.outcome not in (Outcome.STOPPED, Outcome.LOST):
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


def lose(cluster: Cluster, lease: Lease, reason: str, known: Iterable[Result] = ()) -> None:
    """Give up on a lease. The first sub-task without a `known` result counts as started; the rest were prefetched."""
    results = list(lease.last_report.results if lease.last_report else known)
    lease.task.has_lost_run = True
    done = {result.number for result in results}
    first = next((number for number in lease.numbers if number not in done), None)
    if first is not None:
        results.append(Result(first, Outcome.LOST, message=reason))
    take_report(cluster, lease, Report(lease.id, results))


def _hand_back(cluster: Cluster, lease: Lease, numbers: Iterable[int]) -> None:
    job, task = lease.job, lease.task
    for number in numbers:
        verdict = lease.halt.verdicts.get(number) if lease.halt else None
        if verdict and verdict.state.ended:
            tasks.record(cluster, job, task, verdict.record(task, number))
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
        task.running -= 1
        steps.end_with(cluster, lease)
    if task.spec.type.per_node:
        _close_chore(cluster, lease, last)
        return
    for name in _occupied(lease):
        allocation.vacate(cluster, lease, name)
    if task.spec.type is TaskType.BASIC or (lease.halt and lease.halt.outdated):
        task.confirmed = False
    elif task.spec.type is TaskType.SERVICE and last:
        quick = last.seconds < STEADY_SERVICE_SECONDS
        task.crash_streaks[_place(lease)] = task.crash_streaks.get(_place(lease), 0) + 1 if quick else 0


def _close_chore(cluster: Cluster, lease: Lease, last: SubtaskRecord | None) -> None:
    job = lease.job
    holding = job.holdings[lease.node]
    holding.chore = None
    if (last is None or last.state is TaskState.CANCELED) and lease.halt is None:
        allocation.save(cluster, job, holding)  # The cluster failed it, so it is due again.
    elif holding.stage is Stage.RELEASING:
        allocation.wind_up(cluster, job, holding)
    elif job.ending or (last and last.state is TaskState.FINISHED):
        make_ready(cluster, job, holding)
    else:
        job.unprepared_nodes[holding.node] = _failure(last)
        cluster.note(job, f"Node Preparation failed on {holding.node}")
        cluster.save_job(job)
        for waiting in list(holding.leases.values()):
            stop(cluster, waiting, None)
        allocation.wind_up(cluster, job, holding)


def _failure(record: SubtaskRecord | None) -> str:
    if record is None:
        return "It was canceled."
    lines = (record.stderr or record.stdout).decode(errors="replace").replace("\0", "").strip().splitlines()
    return record.error_message + (f" Its last output: {lines[-1][-200:]}" if lines else "")


def _occupied(lease: Lease) -> Iterable[str]:
    return lease.cores if lease.job.spec.type is JobType.BATCH else ()


def _place(lease: Lease) -> tuple[str, int]:
    return lease.node, lease.cores[lease.node][0]

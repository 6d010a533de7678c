"""Moves a job through its states. However it ends, it gets an Ending, leaves its nodes, and only then arrives."""

from collections.abc import Iterator

from msgspec.structs import replace

from packhorse.model.reasons import EndCause
from packhorse.model.records import Disposition, Ending
from packhorse.model.spec.states import Hold, JobState, JobType, TaskState, TaskType
from packhorse.model.text import plural
from packhorse.scheduler.cluster import Alarm, Cluster
from packhorse.scheduler.execution import clock, hooks, leases, mail, shared_files, tasks
from packhorse.scheduler.execution.waits import arrays, dependencies, singletons, waiting
from packhorse.scheduler.resources import accounting, allocator
from packhorse.scheduler.state import Job

STOPS_AT_ONCE = 2000
"""The most tasks, leases and allocations of ending jobs that one batch visits, as `stop_some` counts them."""


def settle(cluster: Cluster) -> None:
    """Draw the consequences of whatever has just happened."""
    while cluster.agenda.unsettled:
        batch, cluster.agenda.unsettled = list(cluster.agenda.unsettled.values()), {}
        for job in batch:
            tasks.settle(cluster, job)
            if job.submitted:
                _advance(cluster, job)
            singletons.index(cluster, job)
            if job.array:
                arrays.update(cluster, job)


def _advance(cluster: Cluster, job: Job) -> None:
    if job.awaits_parents and not job.ending:
        waiting.review(cluster, job)
        if job.stranded and job.spec.cancel_if_hopeless:
            end(cluster, job, JobState.CANCELED, EndCause.DEPENDENCY, "Its parents can no longer let it run.")
    fatal, job.fatal = job.fatal, None
    if job.ending and job.ending.pending:
        cluster.agenda.stopping.setdefault(job.id, _stop_work(cluster, job))
    elif job.ending:
        if job.allocations or job.leases or job.hook:
            return
        if job.running_since is not None and hooks.begin_head_epilog(cluster, job):
            job.running_since = None
            cluster.save_job(job)
            clock.set_alarms(cluster, job)
        else:
            _arrive(cluster, job, job.ending.state)
    elif fatal:
        end(cluster, job, JobState.FAILED, *fatal)
    elif not job.graph.unfinished_minimums and not job.spec.run_until_canceled:
        if failure := _failure(job):
            _head_for(cluster, job, Ending(JobState.FAILED), tasks.failure_cause(job), failure)
        else:
            _head_for(cluster, job, Ending(JobState.FINISHED), None, "")
    elif job.state is JobState.RUNNING and not job.allocations and job.spec.type is JobType.BATCH:
        job.ending = Ending(JobState.QUEUED)
        cluster.save_job(job)


def start(cluster: Cluster, job: Job) -> None:
    cluster.move(job, JobState.RUNNING)
    cluster.note(job, "Started")
    if job.start_time is None:
        job.start_time = max(cluster.wall, job.submit_time or 0)
        accounting.count_start(cluster, job)
        mail.tell_of_start(cluster, job)
    job.footprint.changed.update(job.allocations)
    job.running_since, job.started_at = cluster.wall, cluster.now
    job.suspension, job.warned, job.mailed_percent = None, False, 0
    accounting.begin_life(job)
    clock.set_alarms(cluster, job)
    hooks.begin_head_prolog(cluster, job)
    dependencies.free_children(cluster, job)


def end(
    cluster: Cluster,
    job: Job,
    state: JobState,
    cause: EndCause | None,
    message: str,
    *,
    force: bool = False,
    graceful: bool = False,
) -> None:
    """End a job before its work is done. On a job that is already ending, this can only hurry it."""
    if job.ending and job.ending.state is not JobState.QUEUED:
        state, cause, message = job.ending.state, job.end_cause, job.error_message
        force = force or job.ending.force
        graceful = graceful and (job.ending.graceful or not job.ending.pending)
    is_large = len(job.tasks) + len(job.leases) + len(job.allocations) > STOPS_AT_ONCE
    _head_for(cluster, job, Ending(state, force, graceful, pending=is_large), cause, message)
    cluster.agenda.stopping.pop(job.id, None)
    if not is_large:
        for _ in _stop_work(cluster, job):
            pass


def stop_some(cluster: Cluster) -> None:
    """Go on stopping the large jobs. Their Endings are stored first, so a restart takes up what is left."""
    budget, stopping = STOPS_AT_ONCE, cluster.agenda.stopping
    for job_id, steps in list(stopping.items()):
        for _ in steps:
            if not (budget := budget - 1):
                return
        job = cluster.jobs[job_id]
        assert job.ending
        del stopping[job_id]
        job.ending = replace(job.ending, pending=False)
        cluster.save_job(job)


def _stop_work(cluster: Cluster, job: Job) -> Iterator[None]:
    """Stop what the job's Ending calls for. Events may come between any two steps, and all may be done twice."""
    assert job.ending
    finishing, force, graceful = job.ending.state is JobState.FINISHED, job.ending.force, job.ending.graceful
    message = f"The job was stopped. {job.error_message}"
    disposition = Disposition(TaskState.FINISHED if finishing else TaskState.FAILED, message, job.end_cause)
    tasks.settle(cluster, job)
    for task in reversed(job.tasks):  # The list of those that are ready shrinks most cheaply from its end.
        if not task.spec.type.per_node and not task.state.ended and not task.default_state.ended:
            lasting = task.spec.type is TaskType.SERVICE or (task.spec.type is TaskType.BASIC and task.running)
            default_state = TaskState.FINISHED if finishing and lasting and not graceful else TaskState.CANCELED
            tasks.set_default_state(cluster, job, task, default_state, message)
        yield
    yield from _stop_leases(cluster, job, None if graceful else disposition, force=force)
    if not graceful:
        hooks.stop_prologs(cluster, job, force=force)


def interrupt(cluster: Cluster, job: Job, disposition: Disposition) -> None:
    """Take a job off its nodes and put it back in the queue. A Prolog runs on, as it may be what asked for this."""
    job.ending, job.end_cause, job.error_message = Ending(JobState.QUEUED), None, ""
    accounting.holding_of(job).interrupted_by = disposition.cause
    cluster.save_job(job)
    for _ in _stop_leases(cluster, job, disposition, force=False):
        pass


def _stop_leases(cluster: Cluster, job: Job, disposition: Disposition | None, *, force: bool) -> Iterator[None]:
    for lease in list(job.leases.values()):
        if lease.id not in job.leases:
            continue
        kind = lease.task.spec.type
        if kind is TaskType.SERVICE and disposition is None:  # It would never end by itself.
            leases.stop(cluster, lease, Disposition(TaskState.FINISHED, "The job was stopped.", job.end_cause))
        elif force or kind is not TaskType.NODE_RELEASE:
            leases.stop(cluster, lease, disposition, force=force)
        yield
    for allocation in list(job.allocations.values()):
        if allocation.slots:
            allocator.save(cluster, job, allocation)
        yield


def _head_for(cluster: Cluster, job: Job, ending: Ending, cause: EndCause | None, message: str) -> None:
    job.ending, job.end_cause, job.error_message = ending, cause, message
    clock.resume(cluster, job)
    passage = JobState.CANCELING if ending.state is JobState.CANCELED else JobState.FINISHING
    if job.state is not passage:
        cluster.move(job, passage)
    cluster.save_job(job)


def _arrive(cluster: Cluster, job: Job, state: JobState) -> None:
    if job.state is not state:
        cluster.move(job, state)
    job.ending = job.running_since = job.chosen_group = job.footprint.variables = None
    job.footprint.allotted, job.step_count, job.preempted_by = {}, 0, None
    job.filter = job.filter.off_nodes()
    cluster.timers.cancel((Alarm.FILTER, job.id))
    cluster.save_job(job)
    if state is JobState.QUEUED:
        cluster.note(job, "Queued again")
        if job.suspended:  # Whoever suspended it does not want it to run.
            job.hold = Hold.OPERATOR
        job.suspension = job.suspended_at = None
        accounting.end_life(cluster, job)
        tasks.review_dependents(job)
        if job.start_time is not None:
            mail.tell_of_requeue(cluster, job)
        job.restarts, job.backfilled = job.restarts + (job.start_time is not None), False
        for task in job.tasks:
            if task.confirmed:
                task.confirmed = False
                cluster.save_task(job, task)
        clock.set_alarms(cluster, job)
    else:
        close(cluster, job)


def close(cluster: Cluster, job: Job) -> None:
    """Close the books on a job that has reached a final state."""
    job.end_time = max(cluster.wall, job.start_time or job.submit_time or 0)  # The clock may have stepped back.
    cluster.note(job, f"Job {job.state}")
    if job.hold is Hold.USER:  # An operator's stays, or a cancel and a requeue would get round it.
        job.hold = None
    if job.array:
        arrays.update(cluster, job)
        shared_files.leave(job)
        cluster.effects.ended_elements += job.ranges
    accounting.count_end(cluster, job)
    mail.tell_of_end(cluster, job)
    for task in job.graph.special.values():
        if task.spec.type.per_node and not task.default_state.ended:
            tasks.set_default_state(cluster, job, task, TaskState.CANCELED)
    clock.set_alarms(cluster, job)
    cluster.timers.cancel((Alarm.EXCLUSION, job.id))
    cluster.agenda.ended[job.id] = job
    cluster.jobs_by_owner[job.owner] -= job.weight
    dependencies.step_aside(cluster, job)


def _failure(job: Job) -> str:
    failed = [task for task in job.tasks if task.state is TaskState.FAILED and not task.spec.type.per_node]
    if not failed:
        return ""
    if len(failed) > 1:
        listed = ", ".join(task.label for task in failed[:10]) + (", ..." if len(failed) > 10 else "")
        return f"{len(failed):,} tasks failed: {listed}"
    (task,) = failed
    if task.spec.type is TaskType.BASIC or not task.failed:
        return f"Task {task.label} failed."
    return f"In task {task.label}, {task.failed:,} of {plural(task.total, 'sub-task')} failed."

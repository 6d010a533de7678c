"""What users ask of tasks and sub-tasks. Each handler raises before it changes anything."""

from packhorse.model.api import Receipt
from packhorse.model.checks import checked_task
from packhorse.model.errors import InvalidRequest, NotFound, WrongState
from packhorse.model.records import SubtaskRecord, Verdict
from packhorse.model.states import JobState, TaskState, TaskType
from packhorse.scheduler import events, leases, tasks, templates, validation
from packhorse.scheduler.state import Cluster, Job, Lease, Task


def add(cluster: Cluster, event: events.AddTask) -> Receipt:
    job, spec = cluster.job(event.job_id), checked_task(event.spec)
    if job.state in (JobState.FINISHED, JobState.FINISHING, JobState.CANCELING, JobState.EXTERNAL_VALIDATION):
        raise WrongState(f"Job {job.id} is {job.state}, so no task can be added.")
    if spec.type.per_resource and job.state is not JobState.CONFIGURING:
        raise WrongState(f"A {spec.type} task can be added only while its job is Configuring.")
    ordinary = [TaskType.BASIC] * (len(job.tasks) > len(job.special))
    validation.check_company([*ordinary, *job.special, spec.type], len(job.tasks) + 1)
    if job.submitted:
        validation.check_late_task(cluster, job, spec)
        templates.admit_late_task(cluster, job, spec)
    task = tasks.create(cluster, job, spec)
    tasks.set_fate(cluster, job, task, TaskState.QUEUED if job.submitted else TaskState.CONFIGURING)
    return Receipt(job.id, task.id)


def stop(cluster: Cluster, event: events.StopTask) -> Receipt:
    job, how = cluster.job(event.job_id), event.how
    task, number = _target(job, event.task_id, how.subtask)
    verdict = Verdict(event.state, f"{event.state} by {event.user}" + (f": {how.message}" if how.message else "."))
    if number is None:
        _stop_task(cluster, job, task, verdict, how.force)
    elif lease := _lease_of(task, number):
        leases.stop(cluster, lease, verdict, force=how.force, only=number)
    elif number in task.ledger.pending and not task.fate.ended:
        task.ledger.pending.discard(number)
        tasks.record(cluster, job, task, SubtaskRecord(job.id, task.id, number, verdict.state, verdict.message))
        cluster.save_task(job, task)
    else:
        raise WrongState(f"Sub-task {task.label}.{number} has already ended.")
    return Receipt(job.id, task.id)


def release(cluster: Cluster, event: events.ReleaseJob) -> Receipt:
    job, status = cluster.job(event.job_id), event.exit_status
    held = [task for task in job.tasks if task.spec.allocation_only]
    if not held:
        raise InvalidRequest(f"Job {job.id} has no AllocationOnly task.")
    cause = f"signal {status % 128}" if status % 128 else f"exit code {status // 256}"
    verdict = (
        Verdict(TaskState.FAILED, f"Its client ended with {cause}.") if status else Verdict(TaskState.FINISHED, "")
    )
    for task in held:
        if not task.state.ended and not any(lease.verdict_on(1) for lease in task.leases.values()):
            job.exit_status = max(job.exit_status, status)
            cluster.save_job(job)
            _stop_task(cluster, job, task, verdict, force=True)
    return Receipt(job.id)


def _stop_task(cluster: Cluster, job: Job, task: Task, verdict: Verdict, force: bool) -> None:
    dormant = task.spec.type.per_node and not task.fate.ended  # Between nodes, it only looks ended.
    if task.state.ended and not dormant:
        if task.state is not verdict.state:
            raise WrongState(f"Task {task.label} is {task.state}, so it cannot be {verdict.state.lower()}.")
        return
    if not task.fate.ended:
        task.withdrawn = True
        tasks.set_fate(cluster, job, task, verdict.state, verdict.message)
    for lease in list(task.leases.values()):
        leases.stop(cluster, lease, verdict, force=force)


def requeue(cluster: Cluster, event: events.RequeueTask) -> Receipt:
    job = cluster.job(event.job_id)
    task, number = _target(job, event.task_id, event.how.subtask)
    ledger = task.ledger
    if job.state is not JobState.RUNNING or job.ending:
        raise WrongState(f"Job {job.id} is {job.state}. A task can be requeued only while its job is Running.")
    if not task.spec.is_rerunnable:
        cause = f"a {task.spec.type} task" if task.spec.type.per_resource else "not rerunnable"
        raise InvalidRequest(f"Task {task.label} is {cause}, so it cannot be requeued.")
    if number is None:
        if task.state in (TaskState.QUEUED, TaskState.FINISHED, TaskState.FINISHING):
            raise WrongState(f"Task {task.label} is {task.state}; a Running, Canceled or Failed task can be requeued.")
        tasks.reopen(cluster, job, task)
        for each in list(task.leases.values()):
            leases.stop(cluster, each, Verdict(TaskState.QUEUED, "The task was requeued."))
    elif task.fate.ended:
        raise WrongState(f"Task {task.label} is {task.state} as a whole. Requeue the task rather than one sub-task.")
    elif lease := _lease_of(task, number):
        leases.stop(cluster, lease, Verdict(TaskState.QUEUED, "The sub-task was requeued.", requeues=1), only=number)
    elif any(number in numbers for numbers in (ledger.failed, ledger.interrupted, ledger.withdrawn)):
        tasks.reopen_subtask(cluster, job, task, number)
    else:
        raise WrongState(f"Sub-task {task.label}.{number} is not Running, Canceled or Failed.")
    return Receipt(job.id, task.id)


def _target(job: Job, task_id: int, number: int | None) -> tuple[Task, int | None]:
    task = job.task(task_id)
    if number is not None and number > task.total:
        raise NotFound(f"Task {task.label} has no sub-task {number}.")
    return task, None if task.spec.type is TaskType.BASIC else number


def _lease_of(task: Task, number: int) -> Lease | None:
    return next((lease for lease in task.leases.values() if number in lease.numbers), None)

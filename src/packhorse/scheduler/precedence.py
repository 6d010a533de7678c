"""Jobs that wait for other jobs: for their parents, or for their turn in an array with a limit."""

from collections.abc import Iterable

from packhorse.model.specs import JobSpec
from packhorse.model.states import Condition, JobState
from packhorse.scheduler.state import Cluster, Job, Throttle

_AWAITED = {
    Condition.FINISHED: "finish",
    Condition.STARTED: "start",
    Condition.ENDED: "end",
    Condition.UNSUCCESSFUL: "fail",
}


def unmet(cluster: Cluster, spec: JobSpec, parents: Iterable[int]) -> list[int]:
    known = (cluster.jobs[parent] for parent in dict.fromkeys(parents) if parent in cluster.jobs)
    return [parent.id for parent in known if not _is_met(spec, parent)]


def await_parents(cluster: Cluster, job: Job, parents: list[int]) -> None:
    for parent in job.awaited_jobs:
        _forget_child(cluster, parent, job)
    job.awaited_jobs = parents
    for parent in parents:
        cluster.children.setdefault(parent, set()).add(job.id)


def free_children(cluster: Cluster, parent: Job) -> None:
    for child in [cluster.jobs[child_id] for child_id in sorted(cluster.children.get(parent.id, ()))]:
        if _is_met(child.spec, parent):
            _forget_child(cluster, parent.id, child)
            child.awaited_jobs.remove(parent.id)
            cluster.save_job(child)


def line_up(cluster: Cluster, job: Job) -> None:
    if job.element and job.element.limit:
        throttle = cluster.throttles.setdefault(job.element.array_id, Throttle(job.element.limit))
        if job.state is JobState.QUEUED or job.start_time is None:
            throttle.waiting[job.id] = job
        else:
            throttle.admitted.add(job.id)


def admit(cluster: Cluster, job: Job) -> None:
    """Give any free turns in the job's array to those that have waited longest."""
    if job.element and (throttle := cluster.throttles.get(job.element.array_id)):
        while throttle.waiting and len(throttle.admitted) < throttle.limit:
            admitted = throttle.waiting.pop(next(iter(throttle.waiting)))
            throttle.admitted.add(admitted.id)
            cluster.touch(admitted)
        if not throttle.admitted:
            del cluster.throttles[job.element.array_id]


def is_throttled(cluster: Cluster, job: Job) -> bool:
    throttle = job.element and cluster.throttles.get(job.element.array_id)
    return bool(throttle and job.id in throttle.waiting)


def step_aside(cluster: Cluster, job: Job) -> None:
    """For a job that has ended."""
    for parent in job.awaited_jobs:
        _forget_child(cluster, parent, job)
    free_children(cluster, job)
    if job.element and (throttle := cluster.throttles.get(job.element.array_id)):
        throttle.admitted.discard(job.id)
        throttle.waiting.pop(job.id, None)
        admit(cluster, job)


def explain(cluster: Cluster, job: Job, parent_id: int) -> str:
    parent, condition = cluster.jobs.get(parent_id), job.spec.parent_conditions.get(parent_id, Condition.FINISHED)
    if parent and not parent.state.ended:
        return f"It waits for its parent job {parent_id} to {_AWAITED[condition]}."
    if condition is Condition.UNSUCCESSFUL:
        return f"Its parent job {parent_id} finished, and it was to run only if that failed. Cancel it."
    return f"Its parent job {parent_id} failed or was canceled. Requeue that job, or cancel this one."


def _is_met(child: JobSpec, parent: Job) -> bool:
    match child.parent_conditions.get(parent.id, Condition.FINISHED):
        case Condition.FINISHED:
            return parent.state is JobState.FINISHED
        case Condition.STARTED:
            return parent.state.ended or parent.start_time is not None
        case Condition.ENDED:
            return parent.state.ended
        case Condition.UNSUCCESSFUL:
            return parent.state in (JobState.FAILED, JobState.CANCELED)


def _forget_child(cluster: Cluster, parent: int, child: Job) -> None:
    children = cluster.children.get(parent, set())
    children.discard(child.id)
    if not children:
        cluster.children.pop(parent, None)

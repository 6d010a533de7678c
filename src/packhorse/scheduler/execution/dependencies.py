"""Jobs that wait for other jobs: for their parents, or for their turn in an array with a limit."""

from collections.abc import Iterable

from packhorse.model.reasons import Parent
from packhorse.model.spec.specs import JobSpec
from packhorse.model.spec.states import Condition, JobState
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.state import Job, Throttle

_MOST_NAMED = 10


def array_ids(job: Job) -> range:
    """The ids of all the jobs in its array, or else just its own."""
    if not (element := job.element):
        return range(job.id, job.id + 1)
    # An array has the id of its last job. One that was stored by an earlier release has that of its first.
    named_for_first = job.id > element.array_id or (job.id, element.index) == (element.array_id, element.first)
    first = element.array_id if named_for_first else element.array_id - element.count + 1
    return range(first, first + element.count)


def unmet(cluster: Cluster, spec: JobSpec, parents: Iterable[int]) -> list[int]:
    known = [cluster.jobs[parent] for parent in dict.fromkeys(parents) if parent in cluster.jobs]
    arrays: dict[range, list[Job]] = {}
    for parent in known:
        if _condition(spec, parent.id) is Condition.ANY_UNSUCCESSFUL:
            arrays.setdefault(array_ids(parent), []).append(parent)
    met = set()
    for members in arrays.values():
        finished = [member.id for member in members if member.state is JobState.FINISHED]
        if len(finished) == len(members):
            continue
        met.update([member.id for member in members] if all(member.state.ended for member in members) else finished)
    return [parent.id for parent in known if parent.id not in met and not _is_met(spec, parent)]


def await_parents(cluster: Cluster, job: Job, parents: list[int]) -> None:
    for parent in job.awaited_jobs:
        _forget_child(cluster, parent, job)
    job.awaited_jobs = parents
    for parent in parents:
        cluster.waits.children.setdefault(parent, set()).add(job.id)


def free_children(cluster: Cluster, parent: Job) -> None:
    for child in [cluster.jobs[child_id] for child_id in sorted(cluster.waits.children.get(parent.id, ()))]:
        if _condition(child.spec, parent.id) is Condition.ANY_UNSUCCESSFUL:
            met = _met_in_array(cluster, child, parent)
        else:
            met = [parent.id] if _is_met(child.spec, parent) else []
        for each in met:
            _forget_child(cluster, each, child)
            child.awaited_jobs.remove(each)
        if met:
            cluster.save_job(child)


def _met_in_array(cluster: Cluster, child: Job, parent: Job) -> list[int]:
    """The parents that a child which needs one failure in their array no longer waits for.

    Ended jobs leave memory, so those that failed stay awaited until the rest have ended, as the record of it. If all
    finish, the last stays awaited for ever.
    """
    if not parent.state.ended:
        return []
    ids, failed = array_ids(parent), []
    finished = parent.state is JobState.FINISHED
    for other in child.awaited_jobs:
        if other != parent.id and other in ids and _condition(child.spec, other) is Condition.ANY_UNSUCCESSFUL:
            if other in cluster.jobs and not cluster.jobs[other].state.ended:
                return [parent.id] if finished else []
            failed.append(other)
    return [*failed, parent.id] if failed or not finished else []


def await_again(cluster: Cluster, job: Job) -> None:
    """For an ended job that has been requeued. Whoever still waits for its array to end waits for this job too."""
    ids = array_ids(job)
    waiting = {child for parent, children in cluster.waits.children.items() if parent in ids for child in children}
    for child in map(cluster.jobs.__getitem__, sorted(waiting - cluster.waits.children.get(job.id, set()))):
        if _condition(child.spec, job.id) is Condition.ENDED:
            cluster.waits.children.setdefault(job.id, set()).add(child.id)
            child.awaited_jobs.append(job.id)
            cluster.save_job(child)


def line_up(cluster: Cluster, job: Job) -> None:
    if job.element and job.element.limit:
        throttle = cluster.waits.throttles.setdefault(job.element.array_id, Throttle(job.element.limit))
        if job.state is JobState.QUEUED or job.start_time is None:
            throttle.waiting[job.id] = job
        else:
            throttle.admitted.add(job.id)


def admit(cluster: Cluster, job: Job) -> None:
    """Give any free turns in the job's array to those that have waited longest."""
    if job.element and (throttle := cluster.waits.throttles.get(job.element.array_id)):
        while throttle.waiting and len(throttle.admitted) < throttle.limit:
            admitted = throttle.waiting.pop(next(iter(throttle.waiting)))
            throttle.admitted.add(admitted.id)
            cluster.touch(admitted)
        if not throttle.admitted:
            del cluster.waits.throttles[job.element.array_id]


def is_throttled(cluster: Cluster, job: Job) -> bool:
    throttle = job.element and cluster.waits.throttles.get(job.element.array_id)
    return bool(throttle and job.id in throttle.waiting)


def step_aside(cluster: Cluster, job: Job) -> None:
    """For a job that has ended."""
    for parent in job.awaited_jobs:
        _forget_child(cluster, parent, job)
    free_children(cluster, job)
    if job.element and (throttle := cluster.waits.throttles.get(job.element.array_id)):
        throttle.admitted.discard(job.id)
        throttle.waiting.pop(job.id, None)
        admit(cluster, job)


def first_parents(cluster: Cluster, job: Job) -> tuple[Parent, ...]:
    """The first few of the jobs that it waits for."""
    parents = []
    for parent_id in job.awaited_jobs[:_MOST_NAMED]:
        condition, ended = _condition(job.spec, parent_id), _has_ended(cluster, parent_id)
        hopeless = ended
        if ended and condition is Condition.ANY_UNSUCCESSFUL:  # One that failed is awaited until the rest have ended.
            rest = (other for other in reversed(job.awaited_jobs) if _condition(job.spec, other) is condition)
            hopeless = all(_has_ended(cluster, other) for other in rest)
        parents.append(Parent(parent_id, condition, ended, hopeless))
    return tuple(parents)


def _has_ended(cluster: Cluster, job_id: int) -> bool:
    return job_id not in cluster.jobs or cluster.jobs[job_id].state.ended


def _condition(child: JobSpec, parent_id: int) -> Condition:
    return child.parent_conditions.get(parent_id, Condition.FINISHED)


def _is_met(child: JobSpec, parent: Job) -> bool:
    match _condition(child, parent.id):
        case Condition.FINISHED:
            return parent.state is JobState.FINISHED
        case Condition.STARTED:
            return parent.state.ended or parent.start_time is not None
        case Condition.ENDED:
            return parent.state.ended
        case Condition.UNSUCCESSFUL:
            return parent.state in (JobState.FAILED, JobState.CANCELED)
        case Condition.ANY_UNSUCCESSFUL:
            return False  # One parent alone does not decide it.


def _forget_child(cluster: Cluster, parent: int, child: Job) -> None:
    children = cluster.waits.children.get(parent, set())
    children.discard(child.id)
    if not children:
        cluster.waits.children.pop(parent, None)

"""What the elements of an array have in common: the counts for which other jobs wait, and the limit on those that run.

Elements that have never run and are alike are one job, a record, with the ranges that it stands for. `splitting` takes
elements out of it.
"""

from bisect import bisect_left, insort
from operator import attrgetter

from msgspec.structs import replace

from packhorse.model.arrays import ElementRange
from packhorse.model.records import ArrayRecord
from packhorse.model.spec.states import JobState
from packhorse.scheduler.cluster import Alarm, Cluster
from packhorse.scheduler.execution.waits import dependencies
from packhorse.scheduler.state import Array, Job, Tally

LAST_ID = attrgetter("last_id")


def join(cluster: Cluster, job: Job, stored: ArrayRecord) -> None:
    """For an element that is new in memory. If it is unsuccessful, its array has counted that already."""
    assert job.element
    if (array := cluster.arrays.get(stored.id)) is None:
        fields = {name: getattr(stored, name) for name in ArrayRecord.__struct_fields__}
        array = cluster.arrays[stored.id] = Array(**fields, limit=job.element.limit, follows_output=stored.has_output)
    if job.element.limit != array.limit:  # It has changed since the element ended.
        job.element = replace(job.element, limit=array.limit)
    job.array, job.tally = array, _tally(job)
    array.members += 1
    array.live += job.tally.live
    array.unstarted += job.tally.unstarted
    line_up(cluster, job, array)


def forget(cluster: Cluster, job: Job) -> None:
    """For an ended element that leaves memory."""
    assert job.array
    for each in job.ranges:
        unlist(cluster, each)
    job.array.members -= 1
    if not job.array.members:
        del cluster.arrays[job.array.id]


def enlist(cluster: Cluster, elements: ElementRange) -> None:
    insort(cluster.element_ranges, elements, key=LAST_ID)


def unlist(cluster: Cluster, elements: ElementRange) -> None:
    del cluster.element_ranges[bisect_left(cluster.element_ranges, elements.last_id, key=LAST_ID)]


def update(cluster: Cluster, job: Job) -> None:
    """After any change to an element."""
    array = job.array
    assert array
    before, job.tally = job.tally, _tally(job)
    if job.tally != before:
        _count(cluster, job, array, before)
    if array.limit:
        line_up(cluster, job, array)
        while array.line and len(array.admitted) < array.limit:
            job_id = array.line[0][-1]
            leave_line(array, job_id)
            array.admitted.add(job_id)
            cluster.touch(cluster.jobs[job_id])


def is_throttled(job: Job) -> bool:
    return bool(job.array and job.array.limit and job.id not in job.array.admitted)


def could_start(job: Job) -> int:
    """How many of the jobs that a queued one stands for could start together."""
    if job.array and job.array.limit:
        return min(job.size, job.array.limit - len(job.array.admitted) + 1)
    return job.size


def leave_line(array: Array, job_id: int) -> None:
    array.admitted.discard(job_id)
    if place := array.places.pop(job_id, None):
        del array.line[bisect_left(array.line, place)]


def _tally(job: Job) -> Tally:
    if job.state.ended:
        return Tally(unsuccessful=0 if job.state is JobState.FINISHED else job.size)
    return Tally(live=1, unstarted=int(job.start_time is None))


def _count(cluster: Cluster, job: Job, array: Array, before: Tally) -> None:
    array.live += job.tally.live - before.live
    array.unstarted += job.tally.unstarted - before.unstarted
    has_children = array.id in cluster.waits.children_of_arrays
    if has_children and job.element and job.state is JobState.FINISHED:
        finished = cluster.waits.finished_indices.setdefault(array.id, set())
        finished.update([job.element.index], *(each.indices for each in job.ranges))
    has_failed = job.tally.unsuccessful > before.unsuccessful
    has_output = array.has_output or (job.state.ended and any(task.start_time is not None for task in job.tasks))
    if job.tally.unsuccessful != before.unsuccessful or has_output != array.has_output:
        array.unsuccessful += job.tally.unsuccessful - before.unsuccessful
        array.has_output = has_output
        cluster.changes.arrays[array.id] = array
    if has_children and (has_failed or not array.live or (before.unstarted and not array.unstarted)):
        dependencies.free_children_of_array(cluster, array)


def line_up(cluster: Cluster, job: Job, array: Array) -> None:
    """An element that waits for something else leaves its turn to others. A record takes one turn, for its first."""
    if not array.limit:
        return
    if not job.submitted or (job.state is JobState.QUEUED and not job.allocations and _is_held_back(cluster, job)):
        leave_line(array, job.id)
    elif job.id in array.admitted:
        return
    elif job.allocations or (job.state is not JobState.QUEUED and job.start_time is not None):
        array.admitted.add(job.id)
    elif (place := _place(job)) != array.places.get(job.id):
        leave_line(array, job.id)
        array.places[job.id] = place
        insort(array.line, place)


def _place(job: Job) -> tuple[int, int, int]:
    return abs(job.position), job.ranges[0].first_id if job.ranges else job.id, job.id


def _is_held_back(cluster: Cluster, job: Job) -> bool:
    return bool(job.hold or job.awaits_parents) or (Alarm.HOLD, job.id) in cluster.timers

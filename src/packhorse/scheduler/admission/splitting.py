"""Makes the record of an array, and takes elements out of it when they are about to run or a request names them.

The ids of all elements are reserved at once. A record has the highest id of those that it stands for, so when that
element is taken out, it is the others that become a new job.
"""

from bisect import bisect_left, bisect_right
from copy import copy
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from packhorse.model import api
from packhorse.model.arrays import ElementRange, check_size, in_order
from packhorse.model.errors import InvalidRequest
from packhorse.model.records import ArrayRecord, HistoryRecord, JobRecord
from packhorse.model.spec import grid
from packhorse.model.spec.states import JobState
from packhorse.model.spec.values import MAX_LISTED, Element
from packhorse.scheduler.admission import submission
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.execution import clock, tasks
from packhorse.scheduler.execution.waits import arrays, dependencies
from packhorse.scheduler.state import Job

_FIRST_ID = attrgetter("first_id")
_TASK_STATUS = ("state", "default_state", "withdrawn", "end_time", "error_message", "requeue_count")


def indices_of(array: api.Array) -> list[range]:
    parts = (
        range(each, each + 1) if isinstance(each, int) else range(each.first, each.last + 1, each.step)
        for each in array.indices
    )
    try:
        check_size(indices := in_order(parts, MAX_LISTED))
    except ValueError as error:
        raise InvalidRequest(f"These indices cannot be used: {error}.", field="array") from None
    return indices


def make_record(cluster: Cluster, job: Job, indices: list[range], limit: int | None) -> None:
    """Let a new job, which has the last of the ids that were reserved, stand for all of them."""
    count, first, last = sum(map(len, indices)), indices[0][0], indices[-1][-1]
    step = indices[0].step if len(indices) == 1 and count > 1 else 1
    job.element = Element(job.id, last, count, first, last, step, limit)
    stored = ArrayRecord(id=job.id, first_id=job.id - count + 1, count=count)
    ranges, next_id = [], stored.first_id
    for part in indices:
        ranges.append(ElementRange(next_id, next_id + len(part) - 1, part.start, part.step, job.id))
        next_id += len(part)
    _assign(cluster, job, ranges)
    cluster.jobs_by_owner[job.owner] += job.weight - 1
    cluster.changes.arrays[job.id] = stored
    arrays.join(cluster, job, stored)


def among(record: Job, spans: list[tuple[int, int]]) -> list[ElementRange]:
    """Those of the record's elements that have these ids. The spans rise, and do not overlap."""
    return [each.within(*span) for span in spans for each in record.ranges[_touched(record, *span)]]


def is_due(cluster: Cluster, record: Job) -> bool:
    """Whether placement should have another element. While the last one waits in the same way, the next would too."""
    assert record.array
    last, queue_class = cluster.jobs.get(record.last_split), cluster.queue.class_of(record.id)
    is_alike = last and last.start_time is None and last.spec is record.spec and last.position == record.position
    if queue_class is None or (is_alike and cluster.queue.class_of(record.last_split) == queue_class):
        return False
    return record.array.unstarted <= MAX_LISTED  # An activation filter may put off each one that it is shown.


def cost(element: Job) -> int:
    """The work of storing it, in placements."""
    specs = [task.spec for task in element.tasks]
    return len(specs) + sum(len(spec.script) // 2**15 + len(grid.values(spec)) // 1000 for spec in specs)


def split_first(cluster: Cluster, record: Job) -> Job:
    first = record.ranges[0]
    record.last_split = first.first_id
    return divide(cluster, record, [first.within(first.first_id, first.first_id)])


def divide(cluster: Cluster, record: Job, wanted: list[ElementRange]) -> Job:
    """A job that stands for just these of the record's elements."""
    if (size := sum(len(each.ids) for each in wanted)) == record.size:
        return record
    assert record.array
    weight = record.weight
    for each in wanted:
        _cut(cluster, record, each)
    record.size -= size
    keeps_wanted = wanted[-1].last_id == record.id
    if keeps_wanted or record.size == 1:
        rest = _release(cluster, record)
        kept, wanted = (wanted, rest) if keeps_wanted else (rest, wanted)
        _assign(cluster, record, kept)
    part = _copy(cluster, record, wanted)
    if record.state.ended:
        record.tally = record.tally._replace(unsuccessful=min(record.tally.unsuccessful, record.size))
    else:
        cluster.jobs_by_owner[record.owner] += record.weight + part.weight - weight
    arrays.leave_line(record.array, record.id)
    arrays.update(cluster, record)
    cluster.touch(record)
    return record if keeps_wanted else part


def _touched(record: Job, first_id: int, last_id: int) -> slice:
    ranges = record.ranges
    return slice(bisect_left(ranges, first_id, key=arrays.LAST_ID), bisect_right(ranges, last_id, key=_FIRST_ID))


def _cut(cluster: Cluster, record: Job, gone: ElementRange) -> None:
    place = _touched(record, gone.first_id, gone.last_id)
    (whole,) = record.ranges[place]
    _drop(cluster, whole)
    ends = whole.within(whole.first_id, gone.first_id - 1), whole.within(gone.last_id + 1, whole.last_id)
    record.ranges[place] = left = [each for each in ends if each.ids]
    for each in left:
        _put(cluster, each)


def _release(cluster: Cluster, record: Job) -> list[ElementRange]:
    for each in record.ranges:
        _drop(cluster, each)
    ranges, record.ranges = record.ranges, []
    return ranges


def _assign(cluster: Cluster, job: Job, ranges: list[ElementRange]) -> None:
    job.size = sum(len(each.ids) for each in ranges)
    job.ranges = [replace(each, job_id=job.id) for each in ranges] if job.size > 1 else []
    for each in job.ranges:
        _put(cluster, each)


def _put(cluster: Cluster, elements: ElementRange) -> None:
    arrays.enlist(cluster, elements)
    cluster.changes.element_ranges[elements.last_id] = elements


def _drop(cluster: Cluster, elements: ElementRange) -> None:
    arrays.unlist(cluster, elements)
    cluster.changes.element_ranges[elements.last_id] = None


def _copy(cluster: Cluster, record: Job, ranges: list[ElementRange]) -> Job:
    """A job for these elements, which stands where the record does."""
    assert record.element and record.array
    job = Job(**{name: _own(getattr(record, name)) for name in JobRecord.__struct_fields__}, unit=record.unit)
    job.id, job.holding = ranges[-1].last_id, None
    job.element = replace(record.element, index=ranges[-1].index_of(job.id))
    cluster.jobs[job.id] = cluster.changes.defined_jobs[job.id] = job
    _assign(cluster, job, ranges)
    for source in record.tasks:
        task = tasks.create(cluster, job, source.spec)
        for name in _TASK_STATUS:
            setattr(task, name, getattr(source, name))
    past = (
        (job.create_time, f"Created by {job.owner}"),
        (job.submit_time, "Submitted"),
        (job.end_time, f"Job {job.state}"),
    )
    cluster.changes.history += (HistoryRecord(job.id, time, text) for time, text in past if time is not None)
    if job.state.ended:
        cluster.agenda.ended[job.id] = job
    else:
        dependencies.await_parents(cluster, job, job.awaited_jobs)
        dependencies.await_arrays(cluster, job, job.awaited_arrays)
        clock.set_alarms(cluster, job)
    arrays.join(cluster, job, record.array)
    if job.state is JobState.EXTERNAL_VALIDATION:
        submission.resume(cluster, job)
    cluster.touch(job)
    return job


def _own(value: Any) -> Any:
    return copy(value) if isinstance(value, list | dict | set) else value

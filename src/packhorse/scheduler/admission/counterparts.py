"""Lets each element of an array go once the element with its index in a parent array has finished.

The elements that wait stay one record. Those of the parent that have finished leave memory, so whenever a job begins to
wait, and after a restart, the head reads from the store which they are.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterator

from packhorse.model.ranges import RangeSet
from packhorse.model.spec.states import Condition
from packhorse.scheduler import events
from packhorse.scheduler.admission import splitting
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.execution.waits import dependencies
from packhorse.scheduler.state import Job


def hear_store(cluster: Cluster, event: events.ElementsFinished) -> None:
    cluster.waits.unread_arrays.discard(event.array_id)
    cluster.waits.finished_indices.setdefault(event.array_id, set()).update(event.indices)


def release(cluster: Cluster) -> None:
    finished, cluster.waits.finished_indices = cluster.waits.finished_indices, {}
    for array_id, indices in finished.items():
        for child_id in sorted(cluster.waits.children_of_arrays.get(array_id, ())):
            child = cluster.jobs[child_id]
            if child.spec.parent_arrays[array_id] is not Condition.CORRESPONDING:
                continue
            cluster.touch(child)  # If the array has ended, what is left of it will wait for ever.
            if ids := RangeSet(_ids_of(child, indices)):
                freed = splitting.divide(cluster, child, splitting.among(child, ids.spans())) if child.ranges else child
                dependencies.await_arrays(cluster, freed, [each for each in freed.awaited_arrays if each != array_id])
                cluster.save_job(freed)


def _ids_of(job: Job, indices: Collection[int]) -> Iterator[int]:
    """Of the elements that the job stands for, those that have these indices."""
    if not job.ranges:
        if job.element and job.element.index in indices:
            yield job.id
        return
    for index in sorted(indices):
        elements = job.ranges[bisect_right(job.ranges, index, key=lambda each: each.first_index) - 1]
        if index in elements.indices:
            yield elements.ids[elements.indices.index(index)]

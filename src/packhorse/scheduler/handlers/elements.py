"""A request that names elements of an array gets a job for just those, so that no handler need know of records."""

from msgspec.structs import replace

from packhorse.model.errors import LimitReached
from packhorse.model.ranges import RangeSet
from packhorse.scheduler import events
from packhorse.scheduler.admission import splitting
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.execution import lifecycle
from packhorse.scheduler.handlers import job_requests
from packhorse.scheduler.state import weight_of

MAX_RANGES = 20_000
"""Of one record. They are all written again when its own element is taken out."""


def narrowed(cluster: Cluster, event: events.JobEvent) -> tuple[events.JobEvent, list[tuple[int, int]]]:
    """The event for that job, and the elements that it covers. Nobody can tell that they have been split off."""
    record = cluster.find(event.job_id)
    if record is None or not record.ranges:
        return event, []
    named = RangeSet([event.job_id])
    for first, last in event.elements:
        named.add(first, last)
    wanted = splitting.among(record, named.spans())
    if len(wanted) > 1 and len(record.ranges) + len(wanted) > MAX_RANGES and wanted != record.ranges:
        raise LimitReached(f"The waiting elements of an array can be cut into at most {MAX_RANGES:,} ranges.")
    size = sum(len(each.ids) for each in wanted)
    growth = weight_of(size) + weight_of(record.size - size) - record.weight
    if growth and not record.state.ended and not isinstance(event, events.StopJob):
        job_requests.check_admission(cluster, record.owner, growth)
    job = splitting.divide(cluster, record, wanted)
    lifecycle.settle(cluster)
    return replace(event, job_id=job.id), [(each.first_id, each.last_id) for each in wanted]

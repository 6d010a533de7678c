"""Adds up who has used what, by the hour. The totals are written with the changes that they count, so none is lost."""

from packhorse.model.records import HOUR, PROJECT_CHARACTERS, Usage
from packhorse.model.slots import core_count
from packhorse.model.spec.states import JobState
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.state import Job, NodeAllocation


def accrue(cluster: Cluster, job: Job, allocation: NodeAllocation) -> None:
    """Before an allocation changes in size. Its whole hours are one row, however many they are."""
    seconds, end = cluster.now - allocation.changed_at, cluster.wall
    allocation.changed_at, allocation.since = cluster.now, end
    if seconds <= 0 or not allocation.slots:
        return
    cores, start = core_count(allocation.slots), end - seconds
    first, last = int(start // HOUR), int(end // HOUR)
    spans = [(first, first + 1), (first + 1, last), (last, last + 1)] if first < last else [(last, last + 1)]
    for start_hour, end_hour in spans:
        if (part := min(end, end_hour * HOUR) - max(start, start_hour * HOUR)) > 0:
            row = _row(cluster, job, allocation.node, start_hour, end_hour)
            row.core_seconds += part * cores
            row.gpu_seconds += part * (len(allocation.slots) - cores)


def count_start(cluster: Cluster, job: Job) -> None:
    row = _present_row(cluster, job, next(iter(job.allocations), ""))
    row.jobs_started += 1
    row.wait_seconds += max(0, cluster.wall - (job.submit_time or cluster.wall))


def count_end(cluster: Cluster, job: Job) -> None:
    row = _present_row(cluster, job, next(iter(job.used_nodes), ""))
    row.jobs_ended += 1
    row.jobs_failed += job.state is JobState.FAILED


def count_failed_run(cluster: Cluster, job: Job, node: str) -> None:
    _present_row(cluster, job, node).runs_failed += 1


def _present_row(cluster: Cluster, job: Job, node: str) -> Usage:
    hour = int(cluster.wall // HOUR)
    return _row(cluster, job, node, hour, hour + 1)


def _row(cluster: Cluster, job: Job, node: str, start_hour: int, end_hour: int) -> Usage:
    key = end_hour, start_hour, job.run_as, job.spec.project[:PROJECT_CHARACTERS], node
    return cluster.changes.usage.get(key) or cluster.changes.usage.setdefault(key, Usage(*key))

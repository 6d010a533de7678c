"""The one meter of what jobs hold over time. It feeds each job's own account, the hourly totals and fair share.

The totals are written with the changes that they count, so none is lost.
"""

from packhorse.model.claims import GPU_PARTS, as_gpus
from packhorse.model.records import HOUR, PROJECT_CHARACTERS, Holding, LifeRecord, Usage
from packhorse.model.slots import charged
from packhorse.model.spec.states import JobState
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.resources import fair_share, resource_pools
from packhorse.scheduler.state import Job, NodeAllocation


def meter(cluster: Cluster, job: Job, allocation: NodeAllocation) -> None:
    """After an allocation has changed in size."""
    accrue(cluster, job, allocation)
    node, spec, now = cluster.nodes[allocation.node], job.spec, job.footprint
    cores, gpus = charged(allocation.slots, node.hardware if spec.exclusive else None)
    memory = spec.node_memory if allocation.slots else 0
    if spec.process_memory:
        memory += spec.process_memory * node.count(job.unit, allocation.slots)
    claimed_parts, claimed_mb = allocation.claimed
    gpus, memory = gpus + (0 if spec.exclusive else claimed_parts), memory + claimed_mb
    old_cores, old_gpus, old_memory = allocation.charged
    allocation.charged = cores, gpus, memory
    now.cores += cores - old_cores
    now.gpu_parts += gpus - old_gpus
    now.memory_mb += memory - old_memory
    fair_share.charge(cluster, job.run_as, cores - old_cores + (gpus - old_gpus) / GPU_PARTS)
    cluster.holders.pool_cores[resource_pools.name_of(job)] += cores - old_cores
    if allocation.slots and job.running_since is not None:
        _raise_marks(job, holding_of(job), allocation)
        cluster.changes.jobs[job.id] = job


def holding_of(job: Job) -> Holding:
    job.holding = job.holding or Holding(job.running_since)  # It may have been running since before an upgrade.
    return job.holding


def begin_life(job: Job) -> None:
    """Slots that the job was offered and gave back before it started do not count among the most that it held."""
    holding = holding_of(job)
    holding.start_time = job.running_since
    for allocation in job.allocations.values():
        _raise_marks(job, holding, allocation)


def end_life(cluster: Cluster, job: Job) -> None:
    """Before a job that has ended, or has left its nodes, waits in the queue again."""
    if (holding := job.holding) is None or holding.start_time is None:
        return
    cause = job.end_cause if job.state.ended else holding.interrupted_by
    end = job.end_time or max(cluster.wall, holding.start_time)
    life = LifeRecord(job.id, job.restarts, job.exit_status, job.submit_time, end, job.state, holding, cause)
    cluster.changes.lives.append(life)
    job.holding = None


def _raise_marks(job: Job, holding: Holding, allocation: NodeAllocation) -> None:
    now = job.footprint
    holding.nodes[allocation.node] = max(holding.nodes.get(allocation.node, 0), allocation.charged[0])
    holding.cores = max(holding.cores, now.cores)
    if now.gpu_parts:
        holding.gpus = max(holding.gpus, as_gpus(now.gpu_parts))
    holding.memory_mb = max(holding.memory_mb, now.memory_mb)


def accrue(cluster: Cluster, job: Job, allocation: NodeAllocation) -> None:
    """Book the time since the allocation last changed. Its whole hours are one row, however many they are."""
    seconds, end = cluster.now - allocation.changed_at, cluster.wall
    allocation.changed_at, allocation.since = cluster.now, end
    cores, gpus = allocation.charged[0], allocation.charged[1] / GPU_PARTS
    if seconds <= 0 or not cores + gpus:
        return
    holding, start = holding_of(job), end - seconds
    holding.core_seconds = round(holding.core_seconds + seconds * cores, 6)  # More digits would only take room.
    if gpus:
        holding.gpu_seconds = round(holding.gpu_seconds + seconds * gpus, 6)
    cluster.changes.jobs[job.id] = job
    first, last = int(start // HOUR), int(end // HOUR)
    spans = [(first, first + 1), (first + 1, last), (last, last + 1)] if first < last else [(last, last + 1)]
    for start_hour, end_hour in spans:
        if (part := min(end, end_hour * HOUR) - max(start, start_hour * HOUR)) > 0:
            row = _row(cluster, job, allocation.node, start_hour, end_hour)
            row.core_seconds += part * cores
            row.gpu_seconds += part * gpus


def count_start(cluster: Cluster, job: Job) -> None:
    row = _present_row(cluster, job, next(iter(job.allocations), ""))
    row.jobs_started += 1
    row.wait_seconds += max(0, cluster.wall - (job.submit_time or cluster.wall))


def count_end(cluster: Cluster, job: Job) -> None:
    row = _present_row(cluster, job, next(iter(job.used_nodes), ""))
    row.jobs_ended += job.size
    row.jobs_failed += job.size if job.state is JobState.FAILED else 0


def count_failed_run(cluster: Cluster, job: Job, node: str) -> None:
    _present_row(cluster, job, node).runs_failed += 1


def _present_row(cluster: Cluster, job: Job, node: str) -> Usage:
    hour = int(cluster.wall // HOUR)
    return _row(cluster, job, node, hour, hour + 1)


def _row(cluster: Cluster, job: Job, node: str, start_hour: int, end_hour: int) -> Usage:
    key = end_hour, start_hour, job.run_as, job.spec.project[:PROJECT_CHARACTERS], node
    return cluster.changes.usage.get(key) or cluster.changes.usage.setdefault(key, Usage(*key))

"""Balanced mode: every job has its minimum, and the rest of the cluster is shared out by priority."""

from packhorse.model.states import Bias, Mode, TaskType, Unit
from packhorse.model.values import INT32_MAX
from packhorse.scheduler.state import Alarm, Cluster, Job

_FACTORS = {Bias.NONE: 1, Bias.MEDIUM: 2, Bias.HIGH: 10}
_MOST_TASKS_COUNTED = 10_000


def demand(job: Job) -> int:
    """How many units the job could keep busy."""
    total = job.busy
    for task in map(job.task, job.ready[:_MOST_TASKS_COUNTED]):
        runs = INT32_MAX if task.spec.type is TaskType.SERVICE else len(task.ledger.pending)
        total += runs * task.spec.unit_range[1]
    return min(total, job.maximum)


def is_due(cluster: Cluster) -> bool:
    return cluster.settings.mode is Mode.BALANCED and (Alarm.BALANCE, 0) not in cluster.timers


def share_out(cluster: Cluster) -> None:
    """Set the target of each job that has work waiting. Jobs that count in GPUs share those, and the others cores."""
    cluster.timers.set((Alarm.BALANCE, 0), cluster.now + cluster.settings.rebalancing_interval)
    for gpus in (False, True):
        jobs = [job for job in cluster.elastic.values() if (job.unit is Unit.GPU) == gpus]
        sizes = {job.id: _unit_size(cluster, job) for job in jobs}
        surplus: float = cluster.free_gpus if gpus else cluster.free_cores
        surplus += sum((job.held - job.minimum) * sizes[job.id] for job in jobs)
        wanted = {job.id: max(0, demand(job) - job.minimum) * sizes[job.id] for job in jobs}
        weights = {job.id: _weight(cluster, job) for job in jobs}
        total = sum(weights.values())
        # The most easily satisfied go first, and leave what they do not want to the others.
        for job in sorted(jobs, key=lambda job: (wanted[job.id] / weights[job.id], job.rank)):
            share = min(wanted[job.id], max(0, surplus) * weights[job.id] / max(total, weights[job.id]))
            extra = round(share / sizes[job.id])
            surplus, total = surplus - extra * sizes[job.id], total - weights[job.id]
            if job.target != job.minimum + extra:
                job.target = job.minimum + extra
                cluster.touch(job)


def _weight(cluster: Cluster, job: Job) -> float:
    """A band is 1,000 points of priority."""
    return float((cluster.settings.bias_level or _FACTORS[cluster.settings.bias]) ** (job.spec.priority / 1000))


def _unit_size(cluster: Cluster, job: Job) -> float:
    if job.unit in (Unit.CORE, Unit.GPU):
        return 1
    held = next(iter(job.holdings.values()))
    node = cluster.nodes[held.node]
    return len(node.hardware.cores) / len(node.units(job.unit))

"""Balanced mode: every job has its minimum, and the rest of the cluster is shared out by priority."""

from packhorse.model.spec.states import Bias, Mode, TaskType, Unit
from packhorse.model.spec.values import INT32_MAX
from packhorse.scheduler.cluster import Alarm, Cluster
from packhorse.scheduler.execution import platforms
from packhorse.scheduler.requirements import Selector
from packhorse.scheduler.resources import feasibility
from packhorse.scheduler.state import Job

_FACTORS = {Bias.NONE: 1, Bias.MEDIUM: 2, Bias.HIGH: 10}
_MOST_TASKS_COUNTED = 10_000


def demand(job: Job) -> int:
    """How many units the job could keep busy."""
    total = job.busy
    for task in map(job.task, job.graph.ready[:_MOST_TASKS_COUNTED]):
        runs = INT32_MAX if task.spec.type is TaskType.SERVICE else len(task.ledger.pending)
        total += runs * task.spec.unit_range[1]
    return min(total, max(job.growth_limit, job.busy))


def is_due(cluster: Cluster) -> bool:
    return cluster.settings.mode is Mode.BALANCED and (Alarm.BALANCE, 0) not in cluster.timers


def share_out(cluster: Cluster) -> None:
    """Set the target of each job that has work waiting. Jobs that count in GPUs share those, and the others cores."""
    cluster.timers.set((Alarm.BALANCE, 0), cluster.now + cluster.settings.rebalancing_interval)
    for gpus in (False, True):
        jobs = [job for job in cluster.holders.growing.values() if (job.unit is Unit.GPU) == gpus]
        sizes = {job: _unit_size(cluster, job) for job in jobs}
        wanted = {job: max(0, demand(job) - job.minimum) * sizes[job] for job in jobs}
        # Jobs that are confined to the same nodes can want no more together than those have.
        alike: dict[tuple[Selector, Unit], list[Job]] = {}
        for job in jobs:
            alike.setdefault((platforms.choices(cluster, job)[0], job.unit), []).append(job)
        for (selector, unit), group in alike.items():
            units = sum(size * count for size, count in feasibility.sizes_of(cluster, selector, unit).items())
            surplus = (units - sum(job.minimum for job in group)) * sizes[group[0]]
            wanted |= _divide(cluster, surplus, {job: wanted[job] for job in group}, sizes)
        free = cluster.free.gpus if gpus else cluster.free.cores
        surplus = free + sum((job.held - job.minimum) * sizes[job] for job in jobs)
        for job, share in _divide(cluster, surplus, wanted, sizes).items():
            if job.target != (target := job.minimum + round(share / sizes[job])):
                job.target = target
                cluster.touch(job)


def _divide(cluster: Cluster, surplus: float, wanted: dict[Job, float], sizes: dict[Job, float]) -> dict[Job, float]:
    """By weight, in whole units. The most easily satisfied go first, and leave what they do not want to the others."""
    weights = {job: _weight(cluster, job) for job in wanted}
    total, shares = sum(weights.values()), {}
    for job in sorted(wanted, key=lambda job: (wanted[job] / weights[job], job.sort_key)):
        due = max(0, surplus) * weights[job] / max(total, weights[job])
        shares[job] = round(min(wanted[job], due) / sizes[job]) * sizes[job]
        surplus, total = surplus - shares[job], total - weights[job]
    return shares


def _weight(cluster: Cluster, job: Job) -> float:
    """A band is 1,000 points of priority."""
    return float((cluster.settings.bias_level or _FACTORS[cluster.settings.bias]) ** (job.spec.priority / 1000))


def _unit_size(cluster: Cluster, job: Job) -> float:
    if job.unit in (Unit.CORE, Unit.GPU):
        return 1
    node = cluster.nodes[next(iter(job.allocations))]
    return len(node.hardware.cores) / len(node.units(job.unit))

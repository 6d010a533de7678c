"""Lists the steps that run on the cluster."""

from collections.abc import Iterator
from datetime import UTC, datetime

from packhorse.model.api.summaries import RunningStep
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.state import Lease


def describe_all(cluster: Cluster) -> list[RunningStep]:
    return [step for lease in cluster.leases.values() if lease.start_time for step in _of(lease)]


def _of(lease: Lease) -> Iterator[RunningStep]:
    if lease.task.spec.script:
        start = datetime.fromtimestamp(lease.start_time, UTC)
        yield RunningStep(lease.job_id, "batch", "batch", 1, [lease.node], start, None)
    for step in lease.live_steps.values():
        if step.attached and step.start_time:
            name, nodes = step.program.title, list(dict.fromkeys(step.places))
            start = datetime.fromtimestamp(step.start_time, UTC)
            yield RunningStep(lease.job_id, step.id, name, len(step.places), nodes, start, step.program.runtime)

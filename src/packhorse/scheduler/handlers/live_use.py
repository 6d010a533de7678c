"""Tells which run or rank each piece of dispatched work is, so that the nodes can be asked what it uses."""

from typing import NamedTuple

from packhorse.scheduler.cluster import Cluster


class Subject(NamedTuple):
    job_id: int
    task_id: int
    step: str = ""
    rank: int = 0


def running_work(cluster: Cluster, job_id: int | None) -> dict[str, dict[str, Subject]]:
    """By node and work id: the work of one job, or of all."""
    if job_id and job_id not in cluster.jobs:
        return {}
    leases = cluster.jobs[job_id].leases if job_id else cluster.leases
    found: dict[str, dict[str, Subject]] = {}
    for lease in leases.values():
        if lease.sent:
            found.setdefault(lease.node, {})[lease.id] = Subject(lease.job_id, lease.task_id)
        for step in lease.live_steps.values():
            for node, share in step.shares.items():
                for work_id, rank in share.running.items():
                    found.setdefault(node, {})[work_id] = Subject(lease.job_id, lease.task_id, step.id, rank.number)
    return found

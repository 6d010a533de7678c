"""Resource pools. Each is sure of its share of the usable cores, and what it does not use is lent."""

from packhorse.model.spec.states import Unit
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.state import Job


def name_of(job: Job) -> str:
    return job.spec.pool.lower()


def guarantee(cluster: Cluster, pool: str) -> int:
    weights = cluster.settings.pools
    weight = next((weight for name, weight in weights.items() if name.lower() == pool), 0)
    return weight and cluster.capacity.cores * weight // sum(weights.values())


def unused(cluster: Cluster, job: Job) -> int:
    """How many more of the job's units its pool is sure of. Below 0, how many it has borrowed."""
    pool = name_of(job)
    cores = guarantee(cluster, pool) - cluster.holders.pool_cores[pool]
    if job.unit is Unit.GPU:
        return min(cores, 0)
    # Taking each unit for the largest errs on the side of asking for less, so that pools never take turns preempting.
    nodes = cores // cluster.capacity.largest_node
    if job.unit is not Unit.CORE:
        return nodes
    return nodes * cluster.capacity.smallest_node if job.spec.exclusive else cores

"""The order in which a placement pass serves jobs, and how much each may take when its turn comes.

In Queued mode without pools a job has one turn. Otherwise it may have earlier ones too, for what it is entitled to.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from packhorse.model.spec.states import Mode
from packhorse.model.spec.values import INT32_MAX
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.queue import SortKey
from packhorse.scheduler.requirements import Need, QueueClass
from packhorse.scheduler.resources import fair_share, feasibility, limits, resource_pools
from packhorse.scheduler.state import Job


class Round(IntEnum):
    """What a job asks for in Balanced mode. In Queued mode it asks for everything at once."""

    MINIMUM = 0
    SHARE = 1
    REST = 2


class PlacementKey(NamedTuple):
    """The sort key of one turn of a job in a pass. The lowest goes first."""

    borrows: bool
    """Whether it reaches beyond what its pool is sure of."""
    round: Round
    low_priority: int
    nice: int
    standing: float
    position: int
    job_id: int
    cap: int
    """The most units that the job may hold by the end of it."""


def classify(cluster: Cluster, job: Job, needs: tuple[Need, ...]) -> QueueClass | None:
    """Jobs share a class only if the order of their sort keys is the order of their turns."""
    if not needs:
        return None
    settings = cluster.settings
    entitlements = settings.pools_enabled or settings.mode is Mode.BALANCED
    limit_key = limits.queue_key(cluster, job)
    unlike_others = job.filter.blocks_queue or job.footprint.idle or (job.held and (entitlements or limit_key))
    return QueueClass(
        needs,
        job.run_as if settings.fair_share else "",
        resource_pools.name_of(job) if settings.pools_enabled else "",
        limit_key,
        job.id if unlike_others else 0,
    )


class Order:
    """For one pass. Standings are fixed for that long, so that the order does not shift under it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._standings: dict[str, float] = {}
        self._oversized: dict[str, SortKey] = {}
        """For each pool, the first job that waits for more than the pool is sure of."""
        if not cluster.settings.pools_enabled:
            return
        for sort_key in cluster.queue.fronts():
            job = cluster.jobs[sort_key[-1]]
            possible = (need.total for need in self._needs(job) if feasibility.is_possible(cluster, need))
            if min(possible, default=0) > job.held + max(0, resource_pools.unused(cluster, job)):
                pool = resource_pools.name_of(job)
                self._oversized[pool] = min(sort_key, self._oversized.get(pool, sort_key))

    def key(self, job: Job, after: PlacementKey | None = None) -> PlacementKey:
        """The job's first turn that is of any use to it, or its next."""
        settings = self._cluster.settings
        if settings.fair_share and job.run_as not in self._standings:
            self._standings[job.run_as] = fair_share.standing(self._cluster, job.run_as)
        place = -job.spec.priority, job.spec.nice, self._standings.get(job.run_as, 0), job.position, job.id
        if settings.pools_enabled or settings.mode is Mode.BALANCED:
            least = max(job.held + 1, min((need.total for need in self._needs(job)), default=INT32_MAX))
            for borrows, each_round, cap in self._entitlements(job):
                if least <= cap < INT32_MAX and (after is None or (borrows, each_round) > after[:2]):
                    return PlacementKey(borrows, each_round, *place, cap)
        return PlacementKey(True, Round.REST, *place, INT32_MAX)

    def _entitlements(self, job: Job) -> Iterator[tuple[bool, Round, int]]:
        settings = self._cluster.settings
        rounds = [(Round.MINIMUM, job.minimum), (Round.SHARE, job.target)] if settings.mode is Mode.BALANCED else []
        # A job does not use its pool's guarantee to pass one of its own pool, which would starve or preempt it.
        if settings.pools_enabled and job.sort_key <= self._oversized.get(resource_pools.name_of(job), job.sort_key):
            assured = job.held + resource_pools.unused(self._cluster, job)
            yield from ((False, each, min(cap, assured)) for each, cap in (*rounds, (Round.REST, assured)))
        yield from ((True, each, cap) for each, cap in rounds)

    def _needs(self, job: Job) -> tuple[Need, ...]:
        queue_class = self._cluster.queue.class_of(job.id)
        return queue_class.needs if queue_class else ()

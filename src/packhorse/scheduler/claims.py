"""What the jobs that a pass could not serve are waiting for, and which no job behind them may take.

Backfill is the exception: a job may use a claimed node if it is sure to be gone before the claimant could start.
"""

from collections import Counter
from itertools import chain

from msgspec import Struct

from packhorse.model.states import JobState, Mode, Unit
from packhorse.scheduler import licenses, placement, preemption
from packhorse.scheduler.forecast import Forecast
from packhorse.scheduler.state import Cluster, Job, Need, Node, Selector
from packhorse.scheduler.turns import Turn

_UNRESTRICTED = Selector()


class Claim(Struct, eq=False):
    job: Job
    need: Need
    turn: Turn
    starts_at: float | None = None
    """The soonest that it could start, once someone has asked."""

    def covers(self, node: Node, gpus: bool) -> bool:
        """Whether it claims the node's GPUs, or else its cores."""
        need = self.need
        if node.name not in need.required if need.required else need.selector.why_not(node):
            return False
        if need.alone or need.unit is Unit.NODE or self.job.blocks_queue:
            return True
        if gpus:
            return need.unit is Unit.GPU or need.selector.gpus > 0
        # Cores would stand idle for nothing while the job waits for a GPU.
        return need.unit is not Unit.GPU and node.count(Unit.GPU, node.free) >= need.selector.gpus


class Claims:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._claims: list[Claim] = []
        self.licenses: Counter[str] = Counter()
        self.cover_all_cores = False
        settings = cluster.settings
        self._backfills = bool(settings.backfill_depth and settings.mode is Mode.QUEUED and cluster.endings)
        self._passed = 0
        """How many waiting jobs the pass has looked at behind the first claim."""

    def __bool__(self) -> bool:
        return bool(self._claims)

    def stake(self, job: Job, needs: tuple[Need, ...], turn: Turn) -> Claim | None:
        """A job that the cluster cannot serve at all claims nothing. One that lacks licences claims only those."""
        need = next((need for need in needs if placement.is_possible(self._cluster, need)), None)
        if need is None:
            return None
        licensed = job.blocks_queue or licenses.most_units(self._cluster, job, self.licenses) >= need.total
        if job.spec.licenses:
            self.licenses.update(licenses.lacking(self._cluster, job, need.total))
        if not licensed or (self.cover_all_cores and need.unit is not Unit.GPU and not need.selector.gpus):
            return None
        self._claims.append(claim := Claim(job, need, turn, self._cluster.now if job.blocks_queue else None))
        self.cover_all_cores |= need.selector == _UNRESTRICTED and not need.required and need.unit is not Unit.GPU
        return claim

    def first_on(self, node: Node, gpus: bool) -> Claim | None:
        for claim in self._claims:
            if claim.covers(node, gpus):
                return claim
        return None

    def against(self, job: Job, node: Node, gpus: bool) -> Claim | None:
        """The claim that keeps the job off the node's GPUs or cores, if one does."""
        claim = self.first_on(node, gpus)
        may_try = claim and (job.backfilled or self.look_further) and job.spec.runtime and self._backfills
        return None if claim and may_try and self._is_gone_before(job, claim) else claim

    @property
    def look_further(self) -> bool:
        """Whether the next job behind the claims could still be backfilled."""
        cluster = self._cluster
        deep_enough = cluster.settings.backfill_depth < 0 or self._passed <= cluster.settings.backfill_depth
        return self._backfills and deep_enough and bool(cluster.free_cores or cluster.free_gpus)

    def rule_out(self, job: Job, needs: tuple[Need, ...]) -> bool:
        """A quick way to know that serving a job that holds nothing would be in vain."""
        self._passed += bool(self._claims)
        if not self.cover_all_cores or job.unit is Unit.GPU:
            return False
        if not (
            self.look_further and job.spec.runtime and any(need.total <= self._cluster.free_cores for need in needs)
        ):
            return True
        return len(self._claims) == 1 and not self._is_gone_before(job, self._claims[0])

    def _is_gone_before(self, job: Job, claim: Claim) -> bool:
        cluster = self._cluster
        if claim.starts_at is None:
            # A job that must give way may do so at any moment. Where no limits say when, no wait is certain.
            yielding = (
                each
                for each in cluster.elastic.values()
                if preemption.floor(cluster, each, claim.job, claim.turn) < each.held
            )
            endings = chain(((cluster.now, each.id) for each in yielding), cluster.endings)
            claim.starts_at = Forecast(cluster, claim.job, claim.need).earliest(endings) or cluster.now
        began = job.started_at if job.state is JobState.RUNNING else cluster.now
        return began + (job.spec.runtime or 0) + cluster.settings.grace_period <= claim.starts_at

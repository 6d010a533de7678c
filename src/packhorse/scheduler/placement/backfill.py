"""What the jobs that a pass could not serve are waiting for, and which no job behind them may take.

Backfill is the exception: a job may use a claimed node if it is sure to be gone before the claimant could start.
"""

from collections import Counter
from collections.abc import Hashable
from itertools import chain

from msgspec import Struct

from packhorse.model.reasons import PendingReason
from packhorse.model.spec.states import JobState, Mode, Unit
from packhorse.scheduler.admission import filters
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.events import Filter
from packhorse.scheduler.placement import preemption
from packhorse.scheduler.placement.forecast import Forecast
from packhorse.scheduler.placement.ordering import Turn
from packhorse.scheduler.requirements import Line, Need
from packhorse.scheduler.resources import feasibility, limits
from packhorse.scheduler.state import Job, Meter, Node


class Claim(Struct, eq=False):
    job: Job
    need: Need
    turn: Turn
    starts_at: float | None = None
    """The soonest that it could start, once someone has asked."""
    imminent: bool = False
    """The runs that stand in its way have been told to end."""

    def covers(self, node: Node, gpus: bool) -> bool:
        """Whether it claims the node's GPUs, or else its cores."""
        need = (self.need.gpu_part if gpus else None) or self.need
        if node.name not in need.required if need.required else need.selector.why_not(node):
            return False
        if need.alone or need.unit is Unit.NODE or self.job.blocks_queue:
            return True
        if gpus:
            return need.unit is Unit.GPU or need.selector.gpus > 0
        # While it waits for a GPU, all the cores would stand idle for nothing. `kept_on` has the few that it needs.
        return need.unit is not Unit.GPU and (self.imminent or node.count(Unit.GPU, node.free) >= need.selector.gpus)


class Claims:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._claims: list[Claim] = []
        self._known: set[Hashable] = set()
        self._limited_lines: dict[Line, PendingReason] = {}
        self.charges: Counter[Meter] = Counter()
        self.cover_all_cores = False
        settings = cluster.settings
        self._backfills = bool(settings.backfill_depth and settings.mode is Mode.QUEUED and cluster.endings)
        self._passed = 0
        """How many waiting jobs the pass has looked at behind the first claim."""

    def __bool__(self) -> bool:
        return bool(self._claims)

    def stake(self, job: Job, line: Line, turn: Turn) -> Claim | None:
        """A job that the cluster cannot serve at all claims nothing. One at a limit claims only what that counts."""
        cluster = self._cluster
        need = next((need for need in line.needs if feasibility.is_possible(cluster, need)), None)
        if need is None:
            return None
        if line.limits:
            limited = limits.reason(cluster, job, need.total, self.charges)
            self.charges.update(limits.lacking(cluster, job, need.total))
            if limited and not job.blocks_queue:
                self._limited_lines.setdefault(line, limited)
                return None
        if self.cover_all_cores and not need.takes_gpus:
            return None
        self._claims.append(claim := Claim(job, need, turn, self._cluster.now if job.blocks_queue else None))
        if not need.required and not need.selector.gpus:
            admitted = feasibility.sizes_of(self._cluster, need.selector, need.unit).total()
            self.cover_all_cores |= admitted == self._cluster.capacity.nodes
        return claim

    def is_new(self, claim: Claim) -> bool:
        """Whether the last pass had none like it."""
        self._known.add(terms := (claim.job.id, claim.need, claim.turn[:3], bool(claim.job.held)))
        return terms not in self._cluster.known_claims

    def remember(self) -> None:
        """Keep what a pass has found, for the next one and for those who ask why a job waits."""
        self._cluster.known_claims, self._cluster.limited_lines = self._known, self._limited_lines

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

    def kept_on(self, node: Node) -> tuple[int, int]:
        """The cores and the MB that must be left for the first job that waits for one of the node's GPUs."""
        for claim in self._claims:
            need = claim.need
            if claim.covers(node, True) and claim.job.id not in node.holdings:
                units = need.layout.cores_per_task if need.layout else need.total - claim.job.busy
                return units * (need.unit is Unit.CORE), need.selector.mb_per_node + units * need.selector.mb_per_unit
        return 0, 0

    @property
    def look_further(self) -> bool:
        """Whether the next job behind the claims could still be backfilled."""
        cluster = self._cluster
        deep_enough = cluster.settings.backfill_depth < 0 or self._passed <= cluster.settings.backfill_depth
        return self._backfills and deep_enough and bool(cluster.free_cores or cluster.free_gpus)

    def rule_out(self, job: Job, needs: tuple[Need, ...]) -> bool:
        """A quick way to know that serving a job with nothing idle would be in vain."""
        self._passed += bool(self._claims)
        if not self.cover_all_cores or job.unit is Unit.GPU:
            return False
        fits = (need.total - job.held <= self._cluster.free_cores for need in needs)
        if not (self.look_further and job.spec.runtime and any(fits)):
            return True
        return len(self._claims) == 1 and not self._is_gone_before(job, self._claims[0])

    def _is_gone_before(self, job: Job, claim: Claim) -> bool:
        cluster = self._cluster
        if claim.starts_at is None:
            soon = ((cluster.now, each.id) for each in preemption.yielding(cluster, claim.job, claim.turn))
            endings = chain(soon, cluster.endings)  # Where no limits say when, no wait is certain.
            claim.starts_at = Forecast(cluster, claim.job, claim.need).earliest(endings) or cluster.now
        asking = len(filters.programs(cluster, job, Filter.ACTIVATION)) * cluster.settings.activation_filter_timeout
        began = job.started_at if job.state is JobState.RUNNING else cluster.now + asking
        return began + (job.spec.runtime or 0) + cluster.settings.grace_period <= claim.starts_at

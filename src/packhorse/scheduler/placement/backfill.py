"""Backfill reservations: what the jobs that a pass could not serve wait for, which no job behind them may take.

Backfill is the exception: a job may use a reserved node if it is sure to be gone before the waiting job could start.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import chain

from msgspec import Struct

from packhorse.model.claims import Claim
from packhorse.model.reasons import PendingReason
from packhorse.model.spec.states import JobState, Mode, Unit
from packhorse.scheduler.admission import filters
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.events import Filter
from packhorse.scheduler.placement import preemption
from packhorse.scheduler.placement.forecast import Forecast
from packhorse.scheduler.placement.ordering import PlacementKey
from packhorse.scheduler.requirements import Need, QueueClass
from packhorse.scheduler.resources import feasibility, limits
from packhorse.scheduler.state import Job, Meter, Node


class BackfillReservation(Struct, eq=False):
    job: Job
    need: Need
    key: PlacementKey
    starts_at: float | None = None
    """The soonest that it could start, once someone has asked."""
    imminent: bool = False
    """The attempts that stand in its way have been told to end."""
    rivals: tuple["BackfillReservation", ...] = ()
    """The earlier ones that may wait for what it claims."""

    def covers(self, node: Node, gpus: bool) -> bool:
        """Whether it reserves the node's GPUs, or else its cores."""
        need = (self.need.gpu_part if gpus else None) or self.need
        if node.name not in need.required if need.required else need.selector.why_not(node):
            return False
        if need.alone or need.unit is Unit.NODE or self.job.filter.blocks_queue:
            return True
        if gpus:
            return need.unit is Unit.GPU or need.selector.gpus > 0 or self.job.spec.gpu_share > 0
        # While it waits for a GPU, all the cores would stand idle for nothing. `kept_on` has the few that it needs.
        return need.unit is not Unit.GPU and (
            self.imminent
            or (need.selector.gpus_among(node, node.free) >= need.selector.gpus and self._could_claim(node))
        )

    def _could_claim(self, node: Node) -> bool:
        """If not, it has no use for the cores yet. `against_claim` keeps what it lacks meanwhile."""
        return self.need.selector.can_claim(node) and not self.has_rival_on(node)

    def has_rival_on(self, node: Node) -> bool:
        claim = self.need.selector.claim
        return claim is not None and any(each.covers_claim(node, claim) for each in self.rivals)

    def covers_claim(self, node: Node, claim: Claim) -> bool:
        need, wanted = self.need, self.job.spec.consumables
        if node.name not in need.required if need.required else need.selector.why_not(node):
            return False
        return any(name in wanted for name, _ in claim.counts) or bool(claim.gpu_parts and self.covers(node, True))


class BackfillReservations:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._reserved: list[BackfillReservation] = []
        self._known: set[Hashable] = set()
        self._limited_classes: dict[QueueClass, PendingReason] = {}
        self.charges: Counter[Meter] = Counter()
        self.cover_all_cores = False
        settings = cluster.settings
        self._backfills = bool(settings.backfill_depth and settings.mode is Mode.QUEUED and cluster.endings)
        self._passed = 0
        """How many waiting jobs the pass has looked at behind the first reservation."""

    def __bool__(self) -> bool:
        return bool(self._reserved)

    def reserve(self, job: Job, queue_class: QueueClass, key: PlacementKey) -> BackfillReservation | None:
        """A job that the cluster could never serve reserves nothing. One at a limit reserves only what that counts."""
        cluster = self._cluster
        need = next((need for need in queue_class.needs if feasibility.is_possible(cluster, need)), None)
        if need is None:
            return None
        if queue_class.limits:
            limited = limits.reason(cluster, job, need.total, self.charges)
            self.charges.update(limits.lacking(cluster, job, need.total))
            if limited and not job.filter.blocks_queue:
                self._limited_classes.setdefault(queue_class, limited)
                return None
        if self.cover_all_cores and not (need.takes_gpus or job.spec.consumables):
            return None
        reservation = BackfillReservation(job, need, key, cluster.now if job.filter.blocks_queue else None)
        if job.spec.has_claims:
            reservation.rivals = tuple(
                each for each in self._reserved if each.need.takes_gpus or each.job.spec.consumables
            )
        self._reserved.append(reservation)
        if not (need.required or need.selector.gpus or job.spec.has_claims):
            admitted = feasibility.sizes_of(cluster, need.selector, need.unit).total()
            self.cover_all_cores |= admitted == cluster.capacity.nodes
        return reservation

    def is_new(self, reservation: BackfillReservation) -> bool:
        """Whether the last pass had none like it."""
        terms = reservation.job.id, reservation.need, reservation.key[:3], bool(reservation.job.held)
        self._known.add(terms)
        return terms not in self._cluster.passes.known_backfill

    def remember(self) -> None:
        """Keep what a pass has found, for the next one and for those who ask why a job waits."""
        self._cluster.passes.known_backfill = self._known
        self._cluster.passes.limited_classes = self._limited_classes

    def first_on(self, node: Node, gpus: bool) -> BackfillReservation | None:
        for reservation in self._reserved:
            if reservation.covers(node, gpus):
                return reservation
        return None

    def against(self, job: Job, node: Node, gpus: bool) -> BackfillReservation | None:
        """The reservation that keeps the job off the node's GPUs or cores, if one does."""
        return self._unless_backfilled(job, self.first_on(node, gpus))

    def against_claim(self, job: Job, node: Node, claim: Claim) -> bool:
        """Whether a job before this one waits for what it would claim. Memory is reserved with the cores."""
        if (claim.gpu_parts and self.against(job, node, True)) or (claim.memory_mb and self.against(job, node, False)):
            return True
        first = next((each for each in self._reserved if each.covers_claim(node, claim)), None)
        return self._unless_backfilled(job, first) is not None

    def on_claims_of(self, job: Job) -> Iterator[BackfillReservation]:
        """Those that wait for something that the job's attempts have claimed."""
        for lease in job.leases.values() if job.spec.has_claims else ():
            for name, claim in (lease.claims or {}).items():
                node = self._cluster.nodes[name]
                for each in self._reserved:
                    if each.covers_claim(node, claim):
                        yield each

    def _unless_backfilled(self, job: Job, reservation: BackfillReservation | None) -> BackfillReservation | None:
        may_try = reservation and (job.backfilled or self.look_further) and job.least_runtime and self._backfills
        return None if reservation and may_try and self._is_gone_before(job, reservation) else reservation

    def kept_on(self, node: Node) -> tuple[int, int]:
        """The cores and the MB that must be left for the first job that waits for one of the node's GPUs."""
        for reservation in self._reserved:
            need = reservation.need
            if reservation.covers(node, True) and reservation.job.id not in node.allocations:
                units = (
                    max(need.layout.cores_per_task, need.layout.cores_per_node)
                    if need.layout
                    else need.total - reservation.job.busy
                )
                cores = units if need.unit is Unit.CORE else 0
                return cores, need.selector.mb_per_node + units * need.selector.mb_per_unit
        return 0, 0

    @property
    def look_further(self) -> bool:
        """Whether the next job behind the reservations could still be backfilled."""
        cluster = self._cluster
        deep_enough = cluster.settings.backfill_depth < 0 or self._passed <= cluster.settings.backfill_depth
        return self._backfills and deep_enough and bool(cluster.free.cores or cluster.free.gpus)

    def rule_out(self, job: Job, needs: tuple[Need, ...]) -> bool:
        """A quick way to know that serving a job with nothing idle would be in vain."""
        self._passed += bool(self._reserved)
        if not self.cover_all_cores or job.unit is Unit.GPU:
            return False
        fits = (need.total - job.held <= self._cluster.free.cores for need in needs)
        if not (self.look_further and job.least_runtime and any(fits)):
            return True
        return len(self._reserved) == 1 and not self._is_gone_before(job, self._reserved[0])

    def seconds_left(self, job: Job) -> float:
        """The longest run time with which a job is gone before any reservation on its nodes."""
        passed = (self.first_on(self._cluster.nodes[name], gpus) for name in job.allocations for gpus in (False, True))
        starts = [
            each.starts_at for each in chain(passed, self.on_claims_of(job)) if each and self._is_gone_before(job, each)
        ]
        return min(filter(None, starts), default=math.inf) - self._began(job) - self._cluster.settings.grace_period

    def _is_gone_before(self, job: Job, reservation: BackfillReservation) -> bool:
        cluster = self._cluster
        if reservation.starts_at is None:
            soon = ((cluster.now, each.id) for each in preemption.yielding(cluster, reservation.job, reservation.key))
            endings = chain(soon, cluster.endings)  # Where no limits say when, no wait is certain.
            forecast = Forecast(cluster, reservation.job, reservation.need)
            reservation.starts_at = forecast.earliest(endings) or cluster.now
        return self._began(job) + (job.least_runtime or 0) + cluster.settings.grace_period <= reservation.starts_at

    def _began(self, job: Job) -> float:
        """When its run time began to count, or will at the latest."""
        cluster = self._cluster
        asking = len(filters.programs(cluster, job, Filter.ACTIVATION)) * cluster.settings.activation_filter_timeout
        return job.started_at if job.state is JobState.RUNNING else cluster.now + asking

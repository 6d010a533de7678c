"""When the first jobs of the queue can be expected to start, if every job uses all of its run time.

The jobs are planned in their order, and what one is to have is kept from those behind it from now on. So what a node
has left only grows with time, and a job that is backfilled, or whose forerunners end early, starts sooner than this.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import groupby, repeat
from typing import NamedTuple

from packhorse.model.api.summaries import ExpectedStart
from packhorse.model.claims import Claim
from packhorse.model.slots import core_count
from packhorse.model.spec import layouts
from packhorse.model.spec.states import JobState, Unit
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.execution.waits import arrays
from packhorse.scheduler.placement.ordering import Order
from packhorse.scheduler.requirements import Need
from packhorse.scheduler.resources import feasibility
from packhorse.scheduler.state import Job, Node

MOST_PLANNED = 500
_MOST_VISITS = 30_000
"""To nodes and their bookings. The head does nothing else meanwhile, so the plan ends with the job that passes this."""
_HORIZON_SECONDS = 10 * 365 * 86_400


class _Booking(NamedTuple):
    until: float
    cores: int
    gpus: int
    megabytes: int
    claims: tuple[Claim, ...] = ()


def expected_starts(cluster: Cluster) -> list[ExpectedStart]:
    """A job has none if it waits for anything but nodes, or for a job without a run time."""
    plan, found = _Plan(cluster), dict[int, ExpectedStart]()
    for job, needs in _waiting(cluster):
        if plan.is_spent:
            break
        if start := plan.add(job, needs):
            found.setdefault(job.id, start)
    return list(found.values())


def start_of_last(cluster: Cluster, last: Job, needs: tuple[Need, ...]) -> ExpectedStart | None:
    """Of a job that would join the end of the queue."""
    plan = _Plan(cluster)
    for job, theirs in _waiting(cluster):
        plan.add(job, theirs)
        if plan.is_spent:
            return None
    return plan.add(last, needs)


def _waiting(cluster: Cluster) -> Iterator[tuple[Job, tuple[Need, ...]]]:
    """A record of an array's elements comes once for each that could start now."""
    order, queue = Order(cluster), cluster.queue
    classes = [queue.class_of(front[-1]) for front in heapq.nsmallest(MOST_PLANNED, queue.fronts())]
    lines = (
        (cluster.jobs[sort_key[-1]] for sort_key in queue.members(each))
        for each in classes
        if each and each not in cluster.passes.limited_classes
    )
    for job in heapq.merge(*lines, key=order.key):
        if job.state is JobState.QUEUED and not job.allocations and (queue_class := queue.class_of(job.id)):
            yield from repeat((job, queue_class.needs), arrays.could_start(job))


class _Plan:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._jobs, self._visits = cluster, 0, 0
        self._bookings: dict[str, list[_Booking]] = {}

    @property
    def is_spent(self) -> bool:
        return self._jobs >= MOST_PLANNED or self._visits > _MOST_VISITS

    def add(self, job: Job, needs: tuple[Need, ...]) -> ExpectedStart | None:
        cluster = self._cluster
        self._jobs += 1
        if not (choices := [(*fit, need) for need in needs if (fit := self._first_fit(need))]):
            return None
        start, units, need = min(choices, key=lambda choice: choice[0])
        for name, count in units.items():
            self._book(cluster.nodes[name], need, count, start, start + (job.spec.runtime or math.inf))
        if (wait := start - cluster.now) > _HORIZON_SECONDS:
            return None
        return ExpectedStart(job.id, datetime.fromtimestamp(cluster.wall + wait, UTC), list(units))

    def _first_fit(self, need: Need) -> tuple[float, dict[str, int]] | None:
        """When the need can first be met, which may be infinity, and with how many units of each node."""
        self._visits += len(self._cluster.nodes)
        nodes = (
            node
            for node in self._cluster.nodes.values()
            if node.usable and not need.selector.why_not(node) and (not need.required or node.name in need.required)
        )
        sizes, tally, units = dict[str, int](), Counter[int](), 0
        growth = sorted((when, size, node.name) for node in nodes for when, size in self._growth(node, need) if size)
        for when, changes in groupby(growth, key=lambda change: change[0]):
            for _, size, name in changes:
                before, sizes[name] = sizes.get(name, 0), size
                units += size - before
                tally[before] -= 1
                tally[size] += 1
            if units >= need.total and len(sizes) >= len(need.required):
                self._visits += len(sizes)
                if feasibility.suffices(need, +tally):
                    return when, _shares(need, sizes)
                if self._visits > _MOST_VISITS:
                    break
        return None

    def _book(self, node: Node, need: Need, units: int, start: float, until: float) -> None:
        hardware, selector = node.hardware, need.selector
        megabytes = selector.mb_per_node + units * selector.mb_per_unit
        if need.alone or need.unit is Unit.NODE:
            booking = _Booking(until, len(hardware.cores), len(hardware.gpus), megabytes)
        elif need.unit is Unit.GPU:
            booking = _Booking(until, 0, units, megabytes)
        else:
            cores = units * len(hardware.cores) // len(node.units(need.unit))
            booking = _Booking(until, cores, selector.gpus, megabytes)
        if selector.claim:  # It is placed beside the claims that will be there until it starts, at the least.
            standing = [claim for each in self._of(node) if each.until > start for claim in each.claims]
            unshared = node.slots - {claim.device for claim in standing}
            booking = booking._replace(claims=(selector.place(node, unshared, standing) or selector.claim,))
        self._of(node).append(booking)

    def _growth(self, node: Node, need: Need) -> Iterator[tuple[float, int]]:
        """The units that the node has for this need from each time on."""
        hardware, selector, now = node.hardware, need.selector, self._cluster.now
        cores, gpus, megabytes = len(hardware.cores), len(hardware.gpus), hardware.memory_mb - selector.mb_per_node
        units = selector.size(node, need.unit)
        standing: list[Claim] = []
        self._visits += len(self._of(node))
        for booking in sorted(self._of(node), reverse=True):
            yield max(now, booking.until), units
            cores, gpus, megabytes = cores - booking.cores, gpus - booking.gpus, megabytes - booking.megabytes
            standing += booking.claims
            shared = {claim.device for claim in standing if claim.device is not None}
            whole = gpus - len(shared)
            if need.alone or need.unit is Unit.NODE or min(cores, whole - selector.gpus, megabytes) < 0:
                return
            if selector.claim:
                self._visits += len(standing)
                if not selector.place(node, sorted(node.slots - shared)[:whole], standing):
                    return
            units = whole if need.unit is Unit.GPU else cores * len(node.units(need.unit)) // len(hardware.cores)
            units = min(units, megabytes // selector.mb_per_unit) if selector.mb_per_unit else units
        yield now, units

    def _of(self, node: Node) -> list[_Booking]:
        if node.name not in self._bookings:
            self._bookings[node.name] = [self._held(node, self._cluster.jobs[each]) for each in node.allocations]
        return self._bookings[node.name]

    def _held(self, node: Node, job: Job) -> _Booking:
        slots = node.slots if node.sole_job is job else node.allocations[job.id].slots
        until = math.inf if job.ends_at is None else job.ends_at - self._cluster.settings.grace_period
        megabytes = job.spec.node_memory + node.count(job.unit, slots) * job.spec.process_memory
        cores = core_count(slots)
        claims = tuple(node.claims[each] for each in node.allocations[job.id].leases if each in node.claims)
        megabytes += sum(claim.memory_mb for claim in claims)
        return _Booking(self._cluster.now if job.ending else until, cores, len(slots) - cores, megabytes, claims)


def _shares(need: Need, sizes: dict[str, int]) -> dict[str, int]:
    """How the need is divided among the nodes with the most room."""
    names = sorted(sizes, key=lambda name: -sizes[name])
    if need.layout:
        layout = layouts.widest(need.layout, sizes.values())
        tasks = layouts.spread(layout, [sizes[name] for name in names]) or []
        return {name: count * layout.cores_per_task for name, count in zip(names, tasks, strict=False) if count}
    shares, left = {}, need.total
    for name in names:
        if left > 0 or name in need.required:
            shares[name] = min(sizes[name], max(left, 1))
            left -= shares[name]
    return shares

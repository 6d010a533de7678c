"""Finds room for one job's work among the slots that are free at this moment."""

from collections.abc import Iterable, Iterator
from itertools import chain, compress, islice

from msgspec.structs import replace

from packhorse.model.claims import Claim
from packhorse.model.hostlists import natural_order
from packhorse.model.records import LEAVING
from packhorse.model.spec import layouts
from packhorse.model.spec.specs import TaskSpec
from packhorse.model.spec.states import Unit
from packhorse.model.spec.values import Layout
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.placement.backfill import BackfillReservations
from packhorse.scheduler.requirements import Selector
from packhorse.scheduler.resources import licenses
from packhorse.scheduler.state import Job, Node, Slots, Task

Pick = dict[str, list[Slots]]


_MOST_NODES_AT_ONCE = 256


def kinds_used(job: Job) -> tuple[bool, ...]:
    """Whether its units take up a node's GPUs (True), its cores (False), or both."""
    return (False, True) if job.unit is Unit.NODE or job.spec.exclusive else (job.unit is Unit.GPU,)


class Offers:
    """The units that one job could use at this moment: its own idle ones first, then free ones."""

    def __init__(self, cluster: Cluster, job: Job, selector: Selector, reserved: BackfillReservations) -> None:
        self._cluster, self._job, self._selector, self._reserved = cluster, job, selector, reserved
        self._sorted = None
        if order := job.spec.order_by:
            nodes = cluster.free.nodes_for(job.unit).values()
            self._sorted = sorted(nodes, key=lambda node: [_size(node, key) for key in order])

    def prefer_small_nodes(self) -> None:
        nodes = self._cluster.free.nodes_for(self._job.unit).values()
        self._sorted = sorted(nodes, key=lambda node: (len(node.hardware.gpus), len(node.hardware.cores)))

    def confine(self, task: Task | None, choices: list[Selector]) -> None:
        """Choose the one node of a SingleNode job that is not yet tied to any."""
        if self._selector.only is None:
            choices = choices if self._could_be_together(self._job.minimum) else []
            offers = (offer for choice in choices for offer in self._for(task.spec if task else None, choice))
            fitting = (node.name for node, units in offers if len(units) >= self._job.minimum)
            self._selector = replace(self._selector, only=next(fitting, ""))

    def reach(self, total: int) -> bool:
        """Whether the job could hold this many units in all."""
        job, cluster = self._job, self._cluster
        if total - job.held > (cluster.free.gpus if job.unit is Unit.GPU else cluster.free.cores):
            return False
        found = job.busy
        for _, units in self._all():
            found += len(units)
            if found >= total:
                break
        return found >= total

    def idle_units(self) -> Iterator[tuple[str, Slots]]:
        """The job's own idle units. The caller may occupy each as it comes."""
        for allocation in list(islice(self._job.footprint.idle.values(), _MOST_NODES_AT_ONCE)):
            for unit in self._on(self._cluster.nodes[allocation.node], alone=False):
                if unit[0] in allocation.idle:
                    yield allocation.node, unit

    def free_units(self, count: int) -> Pick:
        """Up to `count` units that the job does not hold yet."""
        pick: Pick = {}
        for node, units in self._all():
            if taken := [unit for unit in units if unit[0] in node.free][:count]:
                pick[node.name] = taken
                count -= len(taken)
            if not count:
                break
        return pick

    def pick(self, task: Task, room: int, choice: Selector) -> Pick | None:
        """Slots for one attempt, on nodes that also meet `choice`."""
        if self._job.spec.consumables and not licenses.runs_left(self._cluster, self._job, self._reserved.charges):
            return None
        pick = self._pick_units(task, room, choice)
        whole = self._job.spec.layout and self._job.spec.exclusive  # As in Slurm, that takes every GPU too.
        if pick and (task.spec.gpus or whole) and self._job.unit is not Unit.NODE:
            for name, units in pick.items():
                node, held = self._cluster.nodes[name], sum(unit[0] < 0 for unit in units)
                gpus = node.units(Unit.GPU, node.free) if whole else self._free_gpus(node)[: task.spec.gpus]
                units += gpus[held:]  # A layout has taken those of its tasks.
        return pick

    def claims(self, pick: Pick, choice: Selector) -> dict[str, Claim]:
        """What the attempt holds beside the slots that were picked for it. With whole GPUs, it needs no share."""
        claims = {}
        for name, units in pick.items() if choice.claim else ():
            node = self._cluster.nodes[name]
            claim = choice.place(node, node.free, node.claims.values())
            assert claim, "the pick has only nodes where it fits"
            has_gpus = any(slot < 0 for unit in units for slot in unit)
            claims[name] = replace(claim, gpu_parts=0, device=None) if has_gpus else claim
        return claims

    def _pick_units(self, task: Task, room: int, choice: Selector) -> Pick | None:
        """As many as the attempt can use within `room`, on as few nodes as possible."""
        least, most = task.spec.unit_range
        most = min(most, room)
        layout = self._job.spec.layout
        together = layout.cores_per_task if layout else least if task.spec.single_node else 1
        if most < least or not self._could_be_together(together):
            return None
        if layout:
            return self._lay_out(layout, self._for(task.spec, choice), most)
        required = [self._cluster.nodes.get(name) for name in task.spec.required_nodes]
        suited = (
            node for node in required if node and self._has_gpus(node, task.spec.gpus) and not choice.why_not(node)
        )
        found = [
            (node, units) for node in suited if (units := self._beside_claim(node, self._on(node, alone=True), choice))
        ]
        if len(found) < len(required):
            return None
        if sum(len(units) for _, units in found) < least:
            others = []
            for node, units in self._for(task.spec, choice):
                if len(units) >= most and not required:
                    return {node.name: units[:most]}
                if node not in required:
                    others.append((node, units))
            found += sorted(others, key=lambda offer: -len(offer[1]))
        if task.spec.single_node:
            found = found[:1]
        pick: Pick = {}
        for position, (node, units) in enumerate(found):
            owed = max(0, len(required) - position - 1)  # Each required node that follows must get one.
            if taken := units[: most - owed]:
                pick[node.name] = taken
                most -= len(taken)
        return pick if sum(map(len, pick.values())) >= least else None

    def _lay_out(self, layout: Layout, offers: Iterable[tuple[Node, list[Slots]]], most: int) -> Pick | None:
        sized: Iterable[tuple[Node, list[Slots], int]] = (
            (node, units, self._usable_cores(layout, node, units)) for node, units in offers
        )
        if layout.most_nodes:
            sized = list(sized)
            layout = layouts.widest(layout, (cores for _, _, cores in sized), most)
        nodes = layout.nodes or 1
        roomy: list[tuple[Node, list[Slots], int]] = []
        tight: list[tuple[Node, list[Slots], int]] = []
        for offer in sized:
            if room := layouts.room(layout, offer[2]):
                (roomy if room * nodes >= layout.tasks else tight).append(offer)
            if len(roomy) == nodes:
                break
        found = roomy + sorted(tight, key=lambda offer: -offer[2])
        counts = layouts.spread(layout, [cores for _, _, cores in found])
        if counts is None:
            return None
        # Ranks go to the nodes in the order of their names, so it is the first of those that get more.
        used = sorted(compress(found, counts), key=lambda offer: natural_order(offer[0].name))
        shares = zip(used, layouts.spread(layout, [cores for _, _, cores in used]) or (), strict=True)
        return {node.name: self._share(layout, node, units, count) for (node, units, _), count in shares if count}

    def _usable_cores(self, layout: Layout, node: Node, units: list[Slots]) -> int:
        return node.usable_cores(layout, list(chain(*units, *self._free_gpus(node)))) if layout.narrows else len(units)

    def _share(self, layout: Layout, node: Node, units: list[Slots], tasks: int) -> list[Slots]:
        if self._job.spec.exclusive:
            return units
        if layout.tasks_per_socket:
            sockets = {core: node.hardware.cores[core].socket for (core,) in units}
            units = [(core,) for core in layouts.core_order(layout, sockets)]
        cores = sorted(units[: max(tasks * layout.cores_per_task, layout.cores_per_node)])
        return cores + self._free_gpus(node)[: layout.gpus_for(tasks)] if layout.gpus_per_task else cores

    def _free_gpus(self, node: Node) -> list[Slots]:
        return node.units(Unit.GPU, node.of_gpu_type(self._selector.gpu_type, node.free))

    def exhausted(self) -> bool:
        return next(self._all(), None) is None

    def _for(self, task: TaskSpec | None, choice: Selector) -> Iterator[tuple[Node, list[Slots]]]:
        gpus, alone = (task.gpus, task.runs_alone) if task else (0, False)
        for node, units in self._all(alone=alone):
            if (choice is self._selector or not choice.why_not(node)) and self._has_gpus(node, gpus):
                usable = self._beside_claim(node, units, choice)
                if usable:
                    yield node, usable

    def _beside_claim(self, node: Node, units: list[Slots], choice: Selector) -> list[Slots]:
        """Those of the node's units that an attempt could have together with its claim."""
        job, claim = self._job, choice.claim
        if claim is None:
            return units
        if not choice.can_claim(node) or self._reserved.against_claim(job, node, claim):
            return []
        own = [unit for unit in units if unit[0] not in node.free]
        spare_mb = self._spare_mb(node) - claim.memory_mb
        if claim.memory_mb and self._reserved.against(job, node, True):
            spare_mb -= self._reserved.kept_on(node)[1]
        if spare_mb < 0 and claim.memory_mb:
            return []
        each = job.spec.process_memory
        return units[: len(own) + max(0, spare_mb) // each] if each else units

    def _spare_mb(self, node: Node) -> int:
        is_new = node.name not in self._job.allocations
        return node.hardware.memory_mb - node.reserved_mb - (self._job.spec.node_memory if is_new else 0)

    def _could_be_together(self, units: int) -> bool:
        """Spares a search of every open node where none has cores enough."""
        if units == 1 or self._job.footprint.idle or self._job.unit is not Unit.CORE:
            return True
        return any(count > 0 for free, count in self._cluster.free.openings.items() if free >= units)

    def _has_gpus(self, node: Node, count: int) -> bool:
        if not count or self._job.unit is Unit.NODE:
            return len(node.hardware.gpus) >= count
        return self._selector.gpus_among(node, node.free) >= count and not self._reserved.against(self._job, node, True)

    def _all(self, *, alone: bool = False) -> Iterator[tuple[Node, list[Slots]]]:
        cluster, own = self._cluster, self._job.footprint.idle
        if self._selector.only == "":  # `confine` found no node.
            return
        others = cluster.free.nodes_for(self._job.unit).values() if self._sorted is None else self._sorted
        for node in chain((cluster.nodes[name] for name in own), (node for node in others if node.name not in own)):
            if units := self._on(node, alone=alone):
                yield node, units

    def _on(self, node: Node, *, alone: bool) -> list[Slots]:
        job = self._job
        allocation = job.allocations.get(node.name)
        if not node.usable or node.sole_lease or node.sole_job not in (None, job) or self._selector.why_not(node):
            return []
        shared = len(node.allocations) > bool(allocation)
        if (shared and (alone or job.spec.exclusive)) or (alone and allocation and allocation.leases):
            return []
        if allocation and allocation.stage in LEAVING:
            return []
        own = node.units(job.unit, allocation.idle) if allocation else []
        spare_mb = self._spare_mb(node)
        if not node.free or spare_mb < 0:
            return own
        if self._reserved and any(self._reserved.against(job, node, gpus) for gpus in kinds_used(job)):
            return own
        free = self._free_gpus(node) if job.unit is Unit.GPU else node.units(job.unit, node.free)
        each = job.spec.process_memory
        if node.hardware.gpus and self._reserved.against(job, node, True):
            cores, megabytes = self._reserved.kept_on(node)
            free, spare_mb = free[cores if job.unit is Unit.CORE else bool(cores) :], spare_mb - megabytes
            if spare_mb < 0:
                return own
        return own + (free[: spare_mb // each] if each else free)


def _size(node: Node, key: str) -> int:
    size = node.hardware.memory_mb if key.endswith("memory") else len(node.hardware.cores)
    return size if key.startswith("-") else -size

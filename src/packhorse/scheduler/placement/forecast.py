"""What a waiting job could have once some of the present work has gone."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from itertools import chain

from msgspec.structs import replace

from packhorse.model.claims import Claim
from packhorse.model.records import LEAVING
from packhorse.model.spec.states import Unit
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.requirements import Need
from packhorse.scheduler.resources import feasibility
from packhorse.scheduler.state import Job, Node


class Forecast:
    def __init__(self, cluster: Cluster, job: Job, need: Need, allowed: Callable[[Node], bool] | None = None) -> None:
        """Start from the free slots, and the job's own idle ones, on the nodes that are `allowed`."""
        self._cluster, self._job, self._need = cluster, job, replace(need, total=max(1, need.total - job.busy))
        self._allowed = allowed or (lambda node: node.usable)
        self._freed: dict[str, dict[int, set[int]]] = {}
        """By node and by job."""
        self._sizes: dict[str, int] = {}
        self._tally: Counter[int] = Counter()
        self.units = 0
        self._gpu_part = need.gpu_part and Forecast(cluster, job, need.gpu_part, allowed)
        if self._gpu_part:
            self._gpu_part._freed = self._freed
        for name in chain(job.footprint.idle, cluster.free.nodes_for(job.unit)):
            self.consider(cluster.nodes[name])

    def is_of_use(self, name: str) -> bool:
        node = self._cluster.nodes[name]
        return self._allowed(node) and not self._need.selector.why_not(node)

    def free(self, other: Job, name: str, slots: Collection[int]) -> None:
        if other is not self._job and self.is_of_use(name):
            self._freed.setdefault(name, {}).setdefault(other.id, set()).update(slots)
            self.consider(self._cluster.nodes[name])

    def take_back(self, other: Job, name: str, slots: Collection[int]) -> None:
        if other.id in self._freed.get(name, ()):
            self._freed[name][other.id].difference_update(slots)
            self.consider(self._cluster.nodes[name])

    def suffices(self) -> bool:
        need = self._need
        least = min(need.total, need.layout.task_cores) if need.layout else need.total
        if self.units < least or not all(self._sizes.get(name) for name in need.required):
            return False
        return feasibility.suffices(need, +self._tally) and (not self._gpu_part or self._gpu_part.suffices())

    def earliest(self, endings: Iterable[tuple[float, int]]) -> float | None:
        """The first of these times at which it suffices, if each job's slots are free by its time."""
        when = self._cluster.now
        for ends_at, job_id in endings:
            if self.suffices():
                break
            when, other = max(when, ends_at), self._cluster.jobs[job_id]
            for name, allocation in other.allocations.items():
                self.free(other, name, allocation.slots)
        return when if self.suffices() else None

    def units_on(self, node: Node) -> int:
        return self._sizes.get(node.name, 0)

    def consider(self, node: Node) -> None:
        if self._gpu_part:
            self._gpu_part.consider(node)
        before, size = self._sizes.get(node.name, 0), self._size(node) if self.is_of_use(node.name) else 0
        if size != before:
            self._sizes[node.name] = size
            self._tally[before] -= bool(before)
            self._tally[size] += bool(size)
            self.units += size - before

    def _size(self, node: Node) -> int:
        job, need, freed = self._job, self._need, self._freed.get(node.name, {})
        own = node.allocations.get(job.id)
        slots, spare_mb = set(node.free), node.hardware.memory_mb - node.reserved_mb
        if own and (own.stage in LEAVING or (own.leases and (need.alone == "task" or node.sole_lease))):
            return 0
        if own:
            slots |= own.idle
            spare_mb += node.count(job.unit, own.idle) * job.spec.process_memory + job.spec.node_memory
        gone = {job.id}
        for other_id, theirs in freed.items():
            other = self._cluster.jobs[other_id]
            slots |= theirs
            spare_mb += node.count(other.unit, theirs) * other.spec.process_memory
            if theirs >= node.allocations[other_id].slots:
                gone.add(other_id)
                spare_mb += other.spec.node_memory
        exclusive = need.alone or node.sole_job or (node.sole_lease and node.sole_lease.job_id not in freed)
        if exclusive and not gone.issuperset(node.allocations):
            return 0
        spare_mb -= need.selector.mb_per_node
        if node.claims or need.selector.claim:
            standing = self._standing(node)
            spare_mb += sum(claim.memory_mb for claim in node.claims.values()) - sum(
                claim.memory_mb for claim in standing
            )
            slots |= node.shared_gpus - {claim.device for claim in standing}
            if need.selector.place(node, slots, standing) is None:
                return 0
        if spare_mb < 0 or (job.unit is not Unit.NODE and need.selector.gpus_among(node, slots) < need.selector.gpus):
            return 0
        return need.selector.units_among(node, job.unit, slots, spare_mb)

    def _standing(self, node: Node) -> list[Claim]:
        """A claim goes with the slots of its lease."""
        freed, leases = self._freed.get(node.name, {}), map(self._cluster.leases.__getitem__, node.claims)
        staying = (each for each in leases if not freed.get(each.job_id, set()).issuperset(each.slots[node.name]))
        return [node.claims[lease.id] for lease in staying]

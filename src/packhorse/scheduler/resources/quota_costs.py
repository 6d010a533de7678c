"""What a job counts for against a quota.

A job asks for units, and what those cost in cores, GPUs and memory can depend on the nodes that it gets. So there is
the least that they could cost, which is known beforehand, and the exact cost of the slots that placement has found.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from packhorse.model.claims import GPU_PARTS, Claim, parts_of
from packhorse.model.reasons import Cap
from packhorse.model.slots import core_count
from packhorse.model.spec.states import Unit
from packhorse.scheduler.cluster import Cluster, NodeSizes
from packhorse.scheduler.requirements import Ask, Selector
from packhorse.scheduler.state import Job

Cost = Mapping[Cap, int]


def held(job: Job) -> Cost:
    footprint = job.footprint
    return {Cap.CORES: footprint.cores, Cap.GPUS: footprint.gpu_parts, Cap.MEMORY: footprint.memory_mb, Cap.JOBS: 1}


def of_slots(cluster: Cluster, job: Job, more: Mapping[str, Collection[int]], claims: Collection[Claim]) -> Cost:
    """What it would add if the job were granted these free slots, by node, and these claims."""
    cores = gpus = megabytes = 0
    for name, slots in more.items():
        node, is_new = cluster.nodes[name], name not in job.allocations
        megabytes += node.count(job.unit, slots) * job.spec.process_memory + (job.spec.node_memory if is_new else 0)
        if is_new or not job.spec.exclusive:
            charged = node.slots if job.spec.exclusive else slots
            cores, gpus = cores + core_count(charged), gpus + len(charged) - core_count(charged)
    parts = gpus * GPU_PARTS + (0 if job.spec.exclusive else sum(claim.gpu_parts for claim in claims))
    megabytes += sum(claim.memory_mb for claim in claims)
    return {Cap.CORES: cores, Cap.GPUS: parts, Cap.MEMORY: megabytes, Cap.JOBS: int(not job.allocations)}


class Estimate(NamedTuple):
    """The least that a job could cost on the nodes that it may use."""

    ask: Ask
    sizes: NodeSizes

    def nodes(self, units: int) -> int:
        layout = self.ask.spec.layout
        return max(-(-units // self.sizes.most_units), (layout and layout.nodes) or 1)

    def cost(self, cap: Cap, units: int) -> int:
        """Of so many units. It leaves out the GPUs that attempts take beside their cores."""
        spec, unit, sizes = self.ask.spec, self.ask.unit, self.sizes
        if not units:
            return 0
        if cap is Cap.JOBS:
            return 1
        if cap is Cap.MEMORY:
            return units * spec.process_memory + self.nodes(units) * spec.node_memory
        whole_nodes = self.nodes(units) if spec.exclusive or unit is Unit.NODE else 0
        if cap is Cap.GPUS:
            return max(units if unit is Unit.GPU else 0, whole_nodes * sizes.fewest_gpus) * GPU_PARTS
        return max(units * sizes.fewest_cores_per_unit, whole_nodes * sizes.fewest_cores)

    def gpus_of_attempts(self) -> list[int]:
        """What one attempt of each task takes beside its cores."""
        layout = self.ask.spec.layout
        of_tasks = layout.gpus_for(layout.tasks) if layout else 0
        share = parts_of(self.ask.spec.gpu_share)
        spans = ((task, self.nodes(task.unit_range[0])) for task in self.ask.tasks)
        return [max(task.gpus * nodes, of_tasks) * GPU_PARTS if task.gpus else share * nodes for task, nodes in spans]


_ONE_CORE_EACH = NodeSizes(fewest_cores=1, fewest_gpus=0, fewest_cores_per_unit=1, most_units=1)


def estimate(cluster: Cluster, job: Job, ask: Ask) -> Estimate:
    spec = ask.spec
    by_node = spec.exclusive or spec.node_memory or spec.gpu_share or any(task.gpus for task in ask.tasks)
    if ask.unit is Unit.CORE and not by_node:
        return Estimate(ask, _ONE_CORE_EACH)
    key, known = (tuple(Selector.choices(job, spec)), ask.unit), cluster.caches.node_sizes
    if key not in known:
        if len(known) > 1000:
            known.clear()
        known[key] = _node_sizes(cluster, *key)
    return Estimate(ask, known[key])


def _node_sizes(cluster: Cluster, selectors: Collection[Selector], unit: Unit) -> NodeSizes:
    """Nodes that are away or have yet to be borrowed count too, so that no job is refused for their absence."""
    known = (*cluster.nodes.values(), *(pool.sample for pool in cluster.node_pools.values()))
    nodes = [node for node in known if node.units(unit) and not all(each.why_not(node) for each in selectors)]
    return NodeSizes(
        min((len(node.hardware.cores) for node in nodes), default=1),
        min((len(node.hardware.gpus) for node in nodes), default=0),
        min((core_count(slots) for node in nodes for slots in node.units(unit)), default=int(unit is not Unit.GPU)),
        max((len(node.units(unit)) for node in nodes), default=2**31),
    )

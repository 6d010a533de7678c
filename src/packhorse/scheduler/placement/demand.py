"""How many more nodes the waiting jobs could use of a node pool. It is worked out when asked, and never in a pass.

Each node pool is asked for all the work that it could take. Which will deliver first, nobody knows.
"""

import math
from collections.abc import Iterator
from itertools import islice

from packhorse.model.claims import GPU_PARTS
from packhorse.model.spec import layouts
from packhorse.model.spec.states import Unit
from packhorse.scheduler import events
from packhorse.scheduler.admission import node_pools
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.execution.waits import arrays
from packhorse.scheduler.placement import balance
from packhorse.scheduler.requirements import Need
from packhorse.scheduler.resources import feasibility, limits
from packhorse.scheduler.state import Job, Lease, Node, NodePool

_MOST_CLASSES, _MOST_JOBS = 200, 5000
"""Of a long queue, only the front is counted. The rest is when its turn comes."""
_ROUNDING = 1e-9


def gauge(cluster: Cluster, pool_name: str, status: str) -> events.Demand:
    pool = cluster.node_pools[pool_name]
    pool.status = status
    nodes = node_pools.present(cluster, pool)
    idle = [node for node in nodes if node.usable and not node.allocations]
    room = pool.terms.most - len(nodes) + len(idle)
    wanted, awaited = 0.0, set[str]()
    for job, need in islice(_waiting(cluster, pool), _MOST_JOBS):
        if wanted >= room:
            break
        wanted = min(room, wanted + arrays.could_start(job) * _nodes_for(cluster, job, need, pool.sample))
        # A job that needs several nodes leaves the first ones idle until the last has come.
        if len(awaited) < min(wanted - _ROUNDING, len(idle)):
            suited = (node.name for node in idle if node.name not in awaited and not need.selector.why_not(node))
            awaited.update(list(islice(suited, math.ceil(wanted - _ROUNDING) - len(awaited))))
    for name in awaited:
        cluster.nodes[name].vacated_at = cluster.now
    more = max(0, math.ceil(wanted - _ROUNDING) - len(awaited))
    return events.Demand(more, {node.name: _use(cluster, node) for node in nodes})


def remarks(cluster: Cluster, needs: tuple[Need, ...]) -> Iterator[str]:
    """What each node pool does for a waiting job, for `packhorse why`."""
    for name, pool in cluster.node_pools.items():
        if not pool.terms.most or any(_helps(cluster, pool, need) for need in needs):
            yield pool.status or f"Pool {name} may bring nodes for it."
        elif not needs[0].required:
            reason = needs[0].selector.why_not(pool.sample) or "too small or too few"
            yield f"Pool {name} cannot help, as its nodes are {reason}."


def _waiting(cluster: Cluster, pool: NodePool) -> Iterator[tuple[Job, Need]]:
    classes = (cluster.queue.class_of(front[-1]) for front in sorted(cluster.queue.fronts()))
    suited = (each for each in classes if each and not all(need.selector.why_not(pool.sample) for need in each.needs))
    for queue_class in islice(suited, _MOST_CLASSES):
        if need := next((need for need in queue_class.needs if _helps(cluster, pool, need)), None):
            yield from ((cluster.jobs[sort_key[-1]], need) for sort_key in cluster.queue.members(queue_class))


def _helps(cluster: Cluster, pool: NodePool, need: Need) -> bool:
    """Whether the need could use the node pool's nodes, and be met if all node pools were at their largest."""
    selector = need.selector
    if need.required or selector.why_not(pool.sample) or selector.size(pool.sample, need.unit) < need.together:
        return False
    sizes = feasibility.sizes_of(cluster, selector, need.unit).copy()
    for each in cluster.node_pools.values():
        if not selector.why_not(each.sample):
            here = (node for node in node_pools.present(cluster, each) if node.present and not selector.why_not(node))
            sizes.subtract(selector.size(node, need.unit) for node in here)
            sizes[selector.size(each.sample, need.unit)] += each.terms.most
    return feasibility.suffices(need, +sizes)


def _nodes_for(cluster: Cluster, job: Job, need: Need, sample: Node) -> float:
    """How many nodes like `sample` the job's waiting work would fill. Small jobs fill fractions."""
    most = limits.headroom(cluster, job, {})
    is_filtered = job.filter.request or job.filter.refused
    if most < need.total or not job.submitted or is_filtered:  # More nodes would not start it.
        return 0
    units, run = min(most, max(balance.demand(job), need.total)) - job.busy, max(1, need.total - job.busy)
    selector, size = need.selector, need.selector.size(sample, need.unit)
    nodes = units / max(1, size - size % need.together)
    if (layout := need.layout) and layout.tasks > 1:
        spread = layout.nodes or math.ceil(layout.tasks / max(1, layouts.room(layout, size)))
        nodes = max(nodes, spread if spread > 1 else 0)
    if selector.gpus and need.unit is not Unit.GPU:
        nodes = max(nodes, units / run / (len(sample.hardware.gpus) // selector.gpus))
    if claim := selector.claim:
        fitting = [sample.stock[name] // count for name, count in claim.counts]
        fitting += [len(sample.hardware.gpus) * (GPU_PARTS // claim.gpu_parts)] if claim.gpu_parts else []
        nodes = max(nodes, units / run / min(fitting, default=math.inf))
    if selector.mb_per_node:
        nodes = max(nodes, 1 / (sample.hardware.memory_mb // selector.mb_per_node))
    if need.alone == "task":
        return max(nodes, units / run)
    return math.ceil(nodes - _ROUNDING) if need.alone else nodes


def _use(cluster: Cluster, node: Node) -> events.NodeUse:
    busy = bool(node.allocations) or any(isinstance(work, Lease) for work in node.work.values())
    idle_seconds = 0 if busy else cluster.now - node.vacated_at
    return events.NodeUse(node.connected, node.offline, busy, idle_seconds, spent=node.seconds_left <= 0)

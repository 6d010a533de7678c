"""Finds room for work, and says what is missing when there is none."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Literal

from msgspec.structs import replace

from packhorse.model.hostlists import natural_order
from packhorse.model.records import LEAVING
from packhorse.model.specs import JobSpec, TaskSpec
from packhorse.model.states import Unit
from packhorse.model.text import plural
from packhorse.model.values import INT32_MAX, Layout
from packhorse.scheduler.state import Cluster, Cores, Job, Need, Node, Selector, Task

Pick = dict[str, list[Cores]]

_MOST_NODES_AT_ONCE = 256


def need_for(job: JobSpec, task: TaskSpec | None, selector: Selector, unit: Unit, minimum: int, busy: int = 0) -> Need:
    """What a job must have to start a run of `task` beside its `busy` units; with no task, just to exist."""
    if task is None:
        return Need(unit, minimum, minimum if job.single_node else 1, selector, alone="job" if job.exclusive else "")
    least = task.unit_range[0]
    total = max(minimum, busy + least)
    together = total if job.single_node else least if task.single_node else 1
    alone: Literal["", "job", "task"] = "task" if task.runs_alone else "job" if job.exclusive else ""
    return Need(unit, total, together, selector, task.required_nodes, alone, None if task.type.per_node else job.layout)


def shortfall(need: Need, nodes: Iterable[Node], why_not: Callable[[Node], str | None]) -> str | None:
    """Why `nodes` could not meet the need even if they were idle."""
    sizes: Counter[int] = Counter()
    refusals: Counter[str] = Counter()
    missing = dict.fromkeys(need.required, "not in the cluster")
    for node in nodes:
        reason = why_not(node)
        if reason:
            refusals[reason] += 1
        else:
            sizes[need.selector.size(node, need.unit)] += 1
        if node.name in missing:
            missing[node.name] = reason or ("" if _is_big_enough(need, node) else "too small")
    for name, reason in missing.items():
        if reason:
            return f"It requires {name}, which is {reason}."
    if _suffices(need, sizes):
        return None
    if need.layout and _capacity(sizes, 1) >= need.total:
        lack = f"It needs {describe(need.layout)}, which do not fit on the nodes that it may use"
    elif sizes and max(sizes) < need.together:
        lack = (
            f"It needs {need.unit.amount(need.together)} on one node, and the largest that it may use has {max(sizes)}"
        )
    else:
        lack = f"It needs {need.unit.amount(need.total)}, and the nodes that it may use have {_capacity(sizes, 1)}"
    if need.selector.mb_per_unit:
        lack += f" with {need.selector.mb_per_unit:,} MB each"
    others = ", ".join(f"{plural(count, 'node')} {reason}" for reason, count in refusals.items())
    return f"{lack} ({others})." if others else f"{lack}."


def describe(layout: Layout) -> str:
    nodes = f" on {plural(layout.nodes, 'node')}" if layout.nodes else ""
    most = f", at most {layout.tasks_per_node} to a node" if layout.tasks_per_node else ""
    return f"{plural(layout.tasks, 'task')} of {plural(layout.cores_per_task, 'core')}{nodes}{most}"


def is_possible(cluster: Cluster, need: Need) -> bool:
    """The quick form of `shortfall`, over the nodes that can be used now."""
    key = need.selector, need.unit
    if key not in cluster.node_sizes:
        if len(cluster.node_sizes) > 1000:
            cluster.node_sizes.clear()
        candidates = (node for node in cluster.nodes.values() if not why_not_now(need.selector, node))
        cluster.node_sizes[key] = Counter(need.selector.size(node, need.unit) for node in candidates)
    required = (cluster.nodes.get(name) for name in need.required)
    present = all(node and not why_not_now(need.selector, node) and _is_big_enough(need, node) for node in required)
    return present and _suffices(need, cluster.node_sizes[key])


def why_not_now(selector: Selector, node: Node) -> str | None:
    if reason := selector.why_not(node):
        return reason
    if node.usable:
        return None
    if node.trouble:
        return f"drained ({node.trouble})"
    return "offline" if node.offline else "ending old work" if node.connected else "not connected"


def _is_big_enough(need: Need, required: Node) -> bool:
    return need.together == 1 or need.selector.size(required, need.unit) >= need.together


def _suffices(need: Need, sizes: Counter[int]) -> bool:
    if layout := need.layout:
        largest = chain.from_iterable(repeat(size, sizes[size]) for size in sorted(sizes, reverse=True))
        return layout.spread(list(islice(largest, layout.nodes or layout.tasks))) is not None
    if need.together > 1 and need.total % need.together == 0:
        return _capacity(sizes, need.together) >= need.total
    return _capacity(sizes, 1) >= need.total and max(sizes) >= need.together


def _capacity(sizes: Counter[int], block: int) -> int:
    return sum(size // block * block * count for size, count in sizes.items())


class Offers:
    """The units that one job could use at this moment: its own idle ones first, then free ones."""

    def __init__(self, cluster: Cluster, job: Job, selector: Selector, is_claimed: Callable[[Node], bool]) -> None:
        self._cluster, self._job, self._selector, self._is_claimed = cluster, job, selector, is_claimed
        self._sorted = None
        if order := job.spec.order_by:
            self._sorted = sorted(cluster.open_nodes.values(), key=lambda node: [_size(node, key) for key in order])

    def confine(self, avoid: str) -> None:
        """Choose the one node of a SingleNode job that is not yet tied to any."""
        if self._selector.only is None:
            alone = any(self._job.task(task_id).spec.runs_alone for task_id in self._job.ready[:1])
            fitting = (node.name for node, units in self._all(alone=alone) if len(units) >= self._job.minimum)
            self._selector = replace(self._selector, only=next((name for name in fitting if name != avoid), ""))

    def reach(self, total: int) -> bool:
        """Whether the job could hold this many units in all."""
        found = self._job.busy
        for _, units in self._all():
            if found >= total:
                break
            found += len(units)
        return found >= total

    def idle_units(self) -> Iterator[tuple[str, Cores]]:
        """The job's own idle units. The caller may occupy each as it comes."""
        for holding in list(islice(self._job.idle_holdings.values(), _MOST_NODES_AT_ONCE)):
            for unit in self._on(self._cluster.nodes[holding.node], alone=False):
                if unit[0] in holding.idle:
                    yield holding.node, unit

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

    def pick(self, task: Task, room: int, avoid: str = "") -> Pick | None:
        """Units for one run: as many as it can use within `room`, on as few nodes as possible."""
        least, most = task.spec.unit_range
        most = min(most, room)
        if most < least:
            return None
        if self._job.spec.layout:
            return self._lay_out(self._job.spec.layout, avoid)
        required = [self._cluster.nodes.get(name) for name in task.spec.required_nodes]
        found = [(node, units) for node in required if node and (units := self._on(node, alone=True))]
        if len(found) < len(required):
            return None
        if sum(len(units) for _, units in found) < least:
            others = []
            for node, units in self._all(alone=task.spec.runs_alone):
                if node.name == avoid:
                    continue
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

    def _lay_out(self, layout: Layout, avoid: str) -> Pick | None:
        nodes = layout.nodes or 1
        roomy: list[tuple[str, list[Cores]]] = []
        tight: list[tuple[str, list[Cores]]] = []
        for node, units in self._all():
            if node.name != avoid and (room := layout.room(len(units))):
                (roomy if room * nodes >= layout.tasks else tight).append((node.name, units))
            if len(roomy) == nodes:
                break
        found = roomy + sorted(tight, key=lambda offer: -len(offer[1]))
        counts = layout.spread([len(units) for _, units in found])
        if counts is None:
            return None
        whole = self._job.spec.exclusive
        shares = sorted(zip(found, counts, strict=False), key=lambda share: natural_order(share[0][0]))
        return {
            name: units[: None if whole else count * layout.cores_per_task] for (name, units), count in shares if count
        }

    def exhausted(self) -> bool:
        return next(self._all(), None) is None

    def _all(self, *, alone: bool = False) -> Iterator[tuple[Node, list[Cores]]]:
        cluster, own = self._cluster, self._job.idle_holdings
        others = cluster.open_nodes.values() if self._sorted is None else self._sorted
        for node in chain((cluster.nodes[name] for name in own), (node for node in others if node.name not in own)):
            if units := self._on(node, alone=alone):
                yield node, units

    def _on(self, node: Node, *, alone: bool) -> list[Cores]:
        job = self._job
        holding = job.holdings.get(node.name)
        if not node.usable or node.sole_lease or node.sole_job not in (None, job) or self._selector.why_not(node):
            return []
        shared = len(node.holdings) > bool(holding)
        if (shared and (alone or job.spec.exclusive)) or (alone and holding and holding.leases):
            return []
        if holding and holding.stage in LEAVING:
            return []
        own = node.units(job.unit, holding.idle) if holding else []
        spare_mb = node.hardware.memory_mb - node.reserved_mb - (0 if holding else job.spec.node_memory)
        if not node.free or spare_mb < 0 or self._is_claimed(node):
            return own
        free, each = node.units(job.unit, node.free), job.spec.process_memory
        return own + (free[: spare_mb // each] if each else free)


def _size(node: Node, key: str) -> int:
    size = node.hardware.memory_mb if key.endswith("memory") else len(node.hardware.cores)
    return size if key.startswith("-") else -size


def free_count(cluster: Cluster, selector: Selector, unit: Unit) -> int:
    nodes = cluster.open_nodes.values()
    each = selector.mb_per_unit
    return sum(
        min(node.count(unit, node.free), (node.hardware.memory_mb - node.reserved_mb) // each if each else INT32_MAX)
        for node in nodes
        if not node.sole_job and not selector.why_not(node)
        if node.hardware.memory_mb - node.reserved_mb >= selector.mb_per_node
    )

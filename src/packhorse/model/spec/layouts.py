"""The arithmetic of a Layout: how many tasks each node takes, which ranks those are, and what each rank gets there.

A job's allocation and a step within it are laid out by the same rules.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, zip_longest

from packhorse.model.spec.values import INT32_MAX, Binding, Layout, RankCommand


def usable_cores(layout: Layout, sockets: Sequence[int], gpus: int) -> int:
    """How many of some cores of a node, given by their sockets, tasks could use beside so many GPUs."""
    if len(sockets) < layout.cores_per_node:
        return 0
    tasks = len(sockets) // layout.cores_per_task
    if most := layout.tasks_per_socket:
        tasks = sum(min(most, count // layout.cores_per_task) for count in Counter(sockets).values())
    if layout.gpus_per_task:
        tasks = min(tasks, gpus // layout.gpus_per_task * layout.tasks_per_gpu)
    return tasks * layout.cores_per_task


def room(layout: Layout, cores: int) -> int:
    """How many tasks a node with so many usable cores can take."""
    return min(cores // layout.cores_per_task, layout.tasks_per_node or layout.tasks)


def widest(layout: Layout, cores: Iterable[int], limit: int = INT32_MAX) -> Layout:
    """The layout with its range of nodes settled, among nodes with these cores and within `limit` cores in all."""
    if not layout.most_nodes:
        return layout
    each = layout.on(1).task_cores if layout.tasks_implied else layout.cores_per_task
    most = min(layout.most_nodes, limit // max(each, layout.cores_per_node), sum(count >= each for count in cores))
    return layout.on(max(layout.nodes or 1, most))


def spread(layout: Layout, cores: Sequence[int]) -> list[int] | None:
    """The tasks on each node that is used, of nodes with these cores in order of preference. None if too few."""
    rooms = [room(layout, count) for count in cores[: layout.nodes]]
    if sum(rooms) < layout.tasks or (layout.nodes and (len(rooms) < layout.nodes or not all(rooms))):
        return None
    if not layout.nodes:
        return _fill([0] * len(rooms), rooms, layout.tasks, layout.tasks)
    if layout.packed:
        return _fill([1] * len(rooms), rooms, layout.tasks, layout.tasks)
    # All are filled to one level of whole planes, and the first get one plane more.
    plane = layout.plane or 1

    def at(level: int) -> list[int]:
        return [min(each, max(1, level * plane)) for each in rooms]

    level = max(0, bisect_left(range(layout.tasks), layout.tasks, key=lambda level: sum(at(level))) - 1)
    return _fill(at(level), at(level + 1), layout.tasks, plane)


def _fill(counts: list[int], rooms: list[int], tasks: int, most: int) -> list[int]:
    left = tasks - sum(counts)
    for position, each in enumerate(rooms):
        more = min(each - counts[position], left, most)
        counts[position], left = counts[position] + more, left - more
    return counts


def places(layout: Layout, counts: Mapping[str, int]) -> list[str]:
    """The node of each rank, given how many each node has."""
    plane = layout.plane or layout.tasks
    turns = ([[node] * min(plane, count - start) for start in range(0, count, plane)] for node, count in counts.items())
    return [node for one_round in zip_longest(*turns, fillvalue=()) for turn in one_round for node in turn]


def core_order(layout: Layout, sockets: Mapping[int, int]) -> list[int]:
    """The cores of a node, given with their sockets, in the order in which tasks take them.

    Each task keeps within a socket while it can, and the sockets take turns unless the layout fills them.
    """
    by_socket: dict[int, list[int]] = {}
    for core, socket in sorted(sockets.items()):
        by_socket.setdefault(socket, []).append(core)
    width = layout.cores_per_task
    shares = [
        [cores[start : start + width] for start in range(0, len(cores) - width + 1, width)][: layout.tasks_per_socket]
        for cores in by_socket.values()
    ]
    groups = chain(*shares) if layout.fills_sockets else chain(*zip_longest(*shares, fillvalue=()))
    return list(dict.fromkeys(chain(*groups, sorted(sockets))))


def cores_of_rank(cores: Sequence[int], width: int, local_id: int) -> list[int]:
    """Its part of the step's cores on its node. Ranks that outnumber those start again from the first."""
    return sorted({cores[(local_id * width + offset) % len(cores)] for offset in range(min(width, len(cores)))})


def gpus_of_rank(binding: Binding, gpus: Sequence[int], local_id: int) -> list[int]:
    """Those of the step's GPUs on its node that it sees."""
    if binding.no_gpus:
        return []
    if binding.gpu_lists:
        return [gpus[position] for position in binding.gpu_lists[local_id % len(binding.gpu_lists)]]
    if not (binding.gpus_per_task and gpus):
        return list(gpus)
    return cores_of_rank(gpus, binding.gpus_per_task, local_id // binding.tasks_per_gpu)


def command_of_rank(commands: Sequence[RankCommand], rank: int) -> list[str] | None:
    """From the first of the commands that is for the rank."""
    for command in commands:
        offset = 0
        for first, last in command.ranks:
            if first <= rank <= last:
                return _filled(command.arguments, {"%t": str(rank), "%o": str(offset + rank - first), "%%": "%"})
            offset += last - first + 1
    return None


def _filled(words: Iterable[str], values: Mapping[str, str]) -> list[str]:
    return [re.sub("%[to%]", lambda found: values[found[0]], word) for word in words]


def is_gpu_type(wanted: str, model: str) -> bool:
    """Whether the type is a run of the model's words. So `a100` is an NVIDIA A100-SXM4-80GB, and `a10` is not."""
    wanted, model = (" ".join(re.findall("[a-z0-9]+", name.lower())) for name in (wanted, model))
    return bool(wanted) and f" {wanted} " in f" {model} "

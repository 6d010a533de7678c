"""The size that a request's options add up to. Each number may be left out, and then follows from the others."""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from packhorse.model.spec.values import Layout
from packhorse.slurm.options import Failure, unsupported

_INVALID_GPUS = "Invalid generic resource (gres) specification"


class Sizes(Struct, frozen=True, kw_only=True):
    """As the options give them, with 0 for one that is left out."""

    tasks: int = 0
    cores_per_task: int = 0
    tasks_per_node: int = 0
    tasks_per_socket: int = 0
    nodes: int = 0
    most_nodes: int = 0
    cores_per_node: int = 0
    gpus: int = 0
    gpus_per_node: int = 0
    gpus_per_task: int = 0
    tasks_per_gpu: int = 0
    cores_per_gpu: int = 0


class Shape(NamedTuple):
    layout: Layout
    gpus: int
    """In all, unless the layout says so already."""
    gpus_per_node: int

    @property
    def least_gpus(self) -> int:
        """On any node of a job."""
        return max(self.gpus_per_node, self.layout.gpus_per_task)

    def memory_for_gpus(self, each: int) -> tuple[int, int]:
        """The MB for each node and for each core that give each of a job's GPUs so many."""
        layout = self.layout
        if self.gpus_per_node:
            return each * self.gpus_per_node, 0
        # A node's last GPU may have fewer tasks than the others.
        spare = each - each // layout.tasks_per_gpu if layout.tasks % layout.tasks_per_gpu else 0
        return spare, -(-each * layout.gpus_per_task // (layout.tasks_per_gpu * layout.cores_per_task))


def of_step(sizes: Sizes) -> Shape:
    sizes = _with_tasks_for_gpus(sizes)
    tasks, per_node, nodes, most = sizes.tasks, sizes.tasks_per_node, sizes.nodes, sizes.most_nodes
    if sizes.gpus and sizes.gpus_per_node and not nodes:
        nodes = most = -(-sizes.gpus // sizes.gpus_per_node)
        tasks = tasks and max(tasks, nodes)
    if tasks and per_node and nodes:
        nodes = min(most, max(nodes, -(-tasks // per_node)))
    nodes, most = min(nodes, tasks or nodes), min(most, tasks or most)
    gpus_per_task, tasks_per_gpu = sizes.gpus_per_task or min(sizes.tasks_per_gpu, 1), sizes.tasks_per_gpu or 1
    layout = Layout(
        tasks or (nodes or 1) * (per_node or 1),
        sizes.cores_per_task or -(-sizes.cores_per_gpu * gpus_per_task // tasks_per_gpu) or 1,
        nodes or None,
        per_node or None,
        most_nodes=most if most > nodes else None,
        tasks_implied=not tasks,
        tasks_per_socket=sizes.tasks_per_socket or None,
        gpus_per_task=gpus_per_task,
        tasks_per_gpu=tasks_per_gpu,
    )
    if sizes.gpus and sizes.gpus < layout.gpus_for(layout.tasks):
        raise Failure(f"{_INVALID_GPUS}: {layout.tasks} tasks need more than --gpus={sizes.gpus}")
    return Shape(layout, 0 if sizes.gpus == layout.gpus_for(layout.tasks) else sizes.gpus, sizes.gpus_per_node)


def of_job(sizes: Sizes) -> Shape:
    """A total of GPUs is divided here, since a job asks for so many on each node or for each task."""
    layout, total, per_node = of_step(sizes)
    if total and not per_node:
        nodes = layout.nodes or -(-layout.tasks // (layout.tasks_per_node or layout.tasks))
        is_settled = (layout.nodes or layout.tasks_per_node) and not layout.most_nodes and not total % nodes
        if not is_settled and not layout.tasks_implied and layout.tasks > 1 and not total % layout.tasks:
            layout = replace(layout, gpus_per_task=total // layout.tasks, tasks_per_gpu=1)
            cores = sizes.cores_per_task or sizes.cores_per_gpu * layout.gpus_per_task or 1
            layout = replace(layout, cores_per_task=cores)
        elif total % nodes:
            raise unsupported(f"Sharing --gpus={total} unevenly among {nodes} nodes", "Use --gpus-per-node.")
        else:
            layout, per_node = layout.on(nodes), total // nodes
    least = max(sizes.cores_per_node, sizes.cores_per_gpu * per_node)
    return Shape(replace(layout, cores_per_node=least if least > layout.cores_per_task else 0), 0, per_node)


def _with_tasks_for_gpus(sizes: Sizes) -> Sizes:
    """A ratio of tasks to GPUs turns a count of GPUs into one of tasks."""
    if sizes.gpus_per_task and sizes.tasks_per_gpu:
        raise Failure("--gpus-per-task is mutually exclusive with --ntasks-per-gpu")
    if not (sizes.gpus_per_task or sizes.tasks_per_gpu):
        return sizes
    in_all, on_node = (
        count * (sizes.tasks_per_gpu or 1) // (sizes.gpus_per_task or 1) for count in (sizes.gpus, sizes.gpus_per_node)
    )
    if sizes.gpus_per_node and on_node < (sizes.tasks_per_node or 1):
        raise Failure(f"{_INVALID_GPUS}: a node's tasks need more than its {sizes.gpus_per_node} GPUs")
    if sizes.tasks_per_gpu and not (sizes.tasks or in_all or on_node):
        raise Failure(f"{_INVALID_GPUS}: --ntasks-per-gpu needs a number of tasks or of GPUs")
    return replace(sizes, tasks=sizes.tasks or in_all, tasks_per_node=sizes.tasks_per_node or on_node)

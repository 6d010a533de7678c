"""Reads the options that say how many tasks, cores and GPUs a job or a step has, and where."""

import os
import re
import sys
from collections import Counter
from functools import partial

from msgspec.structs import replace

from packhorse.model import hostlists
from packhorse.model.spec.values import Layout
from packhorse.slurm import extras, files, units
from packhorse.slurm.layout import placing, shapes
from packhorse.slurm.options import Arguments, Failure, unsupported, value_of

_PASSED_ON = {
    "SLURM_GPUS": "gpus",
    "SLURM_GPUS_PER_NODE": "gpus-per-node",
    "SLURM_GPUS_PER_TASK": "gpus-per-task",
    "SLURM_GPU_BIND": "gpu-bind",
    "SLURM_CPUS_PER_GPU": "cpus-per-gpu",
    "SLURM_NTASKS_PER_CORE": "ntasks-per-core",
    "SLURM_NTASKS_PER_GPU": "ntasks-per-gpu",
    "SLURM_NTASKS_PER_SOCKET": "ntasks-per-socket",
    "SLURM_HINT": "hint",
}
_PLACES_VARIABLE = "SLURM_ARBITRARY_NODELIST"


class Request:
    """The size of a job or of a step."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments = _with_tres_spelled_out(arguments)
        self._types: set[str] = set()
        self.overcommit = "overcommit" in arguments.values
        self.distribution = _distribution(arguments)
        self.places = _places(arguments) if self.distribution.arbitrary else []
        """The node of each rank, if they are listed."""
        self.nodes = tuple(dict.fromkeys(self.places)) or node_names(arguments, "nodelist")
        self.sizes = self._read()
        self._count("ntasks-per-core")  # No core has more than one task, unless it is overcommitted.
        value_of(arguments, "hint", placing.parse_hint)
        if len(self._types) > 1:
            raise unsupported("Asking for several types of GPU at once")
        self.gpu_type = min(self._types, default="")

    @property
    def declines_gpus(self) -> bool:
        """Whether it asks for no GPUs in so many words, where a step would otherwise see its job's."""
        values, sizes = self._arguments.values, self.sizes
        if sizes.gpus or sizes.gpus_per_node or sizes.gpus_per_task or sizes.tasks_per_gpu:
            return False
        in_gres = values.get("gres", "").lower() == "none" or bool(value_of(self._arguments, "gres", extras.parse_gres))
        return in_gres or bool(self._arguments.last_of("gpus", "gpus-per-node", "gpus-per-task"))

    def warn(self, command: str) -> None:
        if 0 < (tasks := self.sizes.tasks) < self.sizes.nodes:
            warning = f"can't run {tasks} processes on {self.sizes.nodes} nodes, setting nnodes to {tasks}"
            print(f"{command}: Warning: {warning}", file=sys.stderr)

    def of_step(self) -> shapes.Shape:
        shape = shapes.of_step(self.sizes)
        return shape._replace(layout=self._distributed(shape.layout))

    def of_job(self) -> shapes.Shape:
        sizes = self.sizes
        if self.overcommit and not (sizes.gpus_per_task or sizes.tasks_per_gpu):  # It holds one task's cores a node.
            layout = shapes.of_step(sizes).layout
            nodes = layout.nodes or -(-layout.tasks // (layout.tasks_per_node or layout.tasks))
            most = layout.most_nodes or nodes
            sizes = replace(sizes, tasks=nodes if most == nodes else 0, tasks_per_node=0, nodes=nodes, most_nodes=most)
        elif self.places:  # Every node has room for as many as the fullest.
            sizes = replace(sizes, tasks=0, tasks_per_node=max(Counter(self.places).values()))
        shape = shapes.of_job(sizes)
        return shape._replace(layout=self._distributed(shape.layout))

    def job_variables(self) -> dict[str, str]:
        """With --ntasks-per-node alone, the head counts the tasks once it knows the nodes."""
        layout, found = self.of_step().layout, self.variables()
        if not layout.tasks_implied or (self.overcommit and layout.tasks_per_node):
            found["SLURM_NTASKS"] = found["SLURM_NPROCS"] = str(layout.tasks)
        if self.places:
            found[_PLACES_VARIABLE] = hostlists.fold(self.places)
        return found

    def variables(self) -> dict[str, str]:
        """Those that Slurm sets only if their option was given."""
        values = self._arguments.values
        found = {name: values[option] for name, option in _PASSED_ON.items() if option in values}
        if self.sizes.tasks_per_node:
            found["SLURM_NTASKS_PER_NODE"] = str(self.sizes.tasks_per_node)
        if "cpus-per-task" in values:
            found["SLURM_CPUS_PER_TASK"] = str(self._count("cpus-per-task"))
        if method := values.get("distribution", "").lower():
            found["SLURM_DISTRIBUTION"] = re.sub(r"=\w+", "", method)
        if method.startswith("plane"):
            found["SLURM_DIST_PLANESIZE"] = str(self.distribution.plane)
        return found | ({"SLURM_OVERCOMMIT": "1"} if self.overcommit else {})

    def _distributed(self, layout: Layout) -> Layout:
        plane, packed, fills_sockets, _ = self.distribution
        return replace(layout, plane=plane, packed=packed, fills_sockets=fills_sockets)

    def _read(self) -> shapes.Sizes:
        arguments, listed = self._arguments, len(self.nodes)
        tasks = len(self.places) or self._count("ntasks")
        nodes, most = value_of(arguments, None if self.places else "nodes", _parse_node_range) or (listed, listed)
        if listed and min(nodes, tasks or nodes) > listed:
            raise unsupported("Asking for more --nodes than --nodelist names")
        if listed:  # The job must have every node that is listed, as far as --nodes allows.
            nodes = most = min(most, listed)
        cores, per_node = arguments.last_of("cpus-per-task", "cpus-per-gpu"), self._gpus_per_node()
        return shapes.Sizes(
            tasks=tasks,
            cores_per_task=self._count("cpus-per-task") if cores == "cpus-per-task" else 0,
            tasks_per_node=0 if self.places else self._count("ntasks-per-node"),
            tasks_per_socket=self._count("ntasks-per-socket"),
            nodes=nodes,
            most_nodes=most,
            cores_per_node=self._count("mincpus"),
            gpus=0 if arguments.last_of("gpus", "gres") == "gres" else self._gpus("gpus"),
            gpus_per_node=per_node,
            gpus_per_task=self._gpus("gpus-per-task"),
            tasks_per_gpu=self._count("ntasks-per-gpu"),
            cores_per_gpu=self._count("cpus-per-gpu") if cores == "cpus-per-gpu" else 0,
        )

    def _gpus_per_node(self) -> int:
        option = self._arguments.last_of("gpus-per-node", "gres")
        is_outdone = option == "gres" and self._arguments.last_of("gpus", "gres") == "gpus"
        return self._gpus(option) if option and not is_outdone else 0

    def _gpus(self, option: str) -> int:
        found = value_of(self._arguments, option, extras.parse_gres if option == "gres" else extras.parse_gpus) or []
        self._types.update(kind for kind, count in found if kind and count)
        return sum(count for _, count in found)

    def _count(self, option: str) -> int:
        return value_of(self._arguments, option, units.parse_count) or 0


def node_names(arguments: Arguments, name: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_listed(arguments, name)))


def _listed(arguments: Arguments, name: str) -> list[str]:
    if name == "nodelist" and arguments.last_of("nodelist", "nodefile") == "nodefile":
        names = value_of(arguments, "nodefile", lambda path: _expand(os.path.join(os.curdir, path)))
    else:
        names = value_of(arguments, name, _expand)
    return list(map(str.lower, names or ()))


def _distribution(arguments: Arguments) -> placing.Distribution:
    parse = partial(placing.parse_distribution, os.environ.get("SLURM_DIST_PLANESIZE", ""))
    return value_of(arguments, "distribution", parse) or placing.Distribution()


def _places(arguments: Arguments) -> list[str]:
    if not arguments.last_of("nodelist", "nodefile"):
        arguments = arguments.over(Arguments())
        if path := os.environ.get("SLURM_HOSTFILE"):
            arguments.set("nodefile", path)
        else:
            arguments.set("nodelist", os.environ.get(_PLACES_VARIABLE, ""))
    places, tasks = _listed(arguments, "nodelist"), value_of(arguments, "ntasks", units.parse_count)
    if len(places) < (tasks or 1):
        raise Failure("--distribution=arbitrary needs a node for each task, from --nodelist or SLURM_HOSTFILE")
    return places[:tasks]


def _with_tres_spelled_out(arguments: Arguments) -> Arguments:
    """--tres-per-task is another way to write two options, which are stronger."""
    spelled = Arguments()
    for item in filter(None, arguments.values.get("tres-per-task", "").split(",")):
        if found := re.fullmatch(r"cpu[=:](.+)", item):
            spelled.set("cpus-per-task", found[1])
        elif found := re.fullmatch(r"gres[/:]gpu(?:[:=](.+))?", item):
            spelled.set("gpus-per-task", (found[1] or "1").replace("=", ":"))
        else:
            raise unsupported(f"--tres-per-task={item}", "It takes cpu and gres/gpu.")
    return arguments.over(spelled)


def _expand(text: str) -> list[str]:
    if "/" not in text:
        return hostlists.expand(text)
    try:  # As in Slurm, a slash makes it a file's name.
        return hostlists.expand(re.sub("#.*", "", files.read(text)))
    except OSError as error:
        raise ValueError(f"the file cannot be read: {error.strerror}") from None


def _parse_node_range(text: str) -> tuple[int, int]:
    least, dash, most = text.partition("-")
    ends = units.parse_count(least), units.parse_count(most if dash else least)
    if ends[0] > ends[1]:
        raise ValueError("the minimum is above the maximum")
    return ends

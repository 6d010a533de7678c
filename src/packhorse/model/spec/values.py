"""The value types that properties are made of, with their limits."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from packhorse.model.spec.states import Unit

INT32_MAX = 2**31 - 1
MAX_SUBTASKS = 1_000_000
MAX_TASKS_PER_JOB = 100_000
MAX_LISTED = 10_000
MAX_NODE_GROUPS = 64
MAX_REQUEST_BYTES = 64 * 2**20
MAX_TEXT = 131_000  # Just under what Linux passes as one argument or variable.
MAX_SCRIPT = 4 * 2**20
MAX_INPUT_DATA = 64 * 1024
MAX_STEP_TASKS = 10_000
BUILT_IN_GROUPS = ("ComputeNodes", "LinuxNodes")
GPU_GROUP = "GpuNodes"
"""Every node with a GPU is in it."""

Count = Annotated[int, Meta(ge=0, le=INT32_MAX)]
Positive = Annotated[int, Meta(ge=1, le=INT32_MAX)]
Index = Annotated[int, Meta(ge=-(2**53), le=2**53)]
Id = Annotated[int, Meta(ge=1, le=2**53)]
Seconds = Annotated[float, Meta(ge=0, le=2**53)]
Duration = Annotated[float, Meta(gt=0, le=2**53)]
Name = Annotated[str, Meta(max_length=1024)]
NodeName = Annotated[str, Meta(pattern=r"^[a-z0-9_][a-z0-9_.-]{0,62}\Z")]
HostName = Annotated[str, Meta(pattern=r"^(@head|[a-z0-9_][a-z0-9_.-]{0,62})\Z")]
GroupName = Annotated[str, Meta(pattern=r"^[^,\x00-\x1f]{1,64}\Z")]
Text = Annotated[str, Meta(max_length=MAX_TEXT)]
Names = Annotated[tuple[Name, ...], Meta(max_length=MAX_LISTED)]
Limits = Annotated[dict[Name, Index], Meta(max_length=32)]
"""Soft resource limits, by their names in the `resource` module. -1 is as much as the node allows."""
Variables = dict[Name, Text | None]
"""A variable whose value is None is unset, whatever a lower level says."""


class Value(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Resources(Value, frozen=True):
    """How many cores, sockets or nodes. On a job, None is calculated from its tasks; on a task it is the other end."""

    min: Positive | None = None
    max: Positive | None = None
    unit: Unit = Unit.CORE


class Bounds(Value, frozen=True):
    """An inclusive range that selects nodes by their size."""

    min: Positive = 1
    max: Positive = INT32_MAX


class Sweep(Value, frozen=True):
    """The indices of a sweep, from `start` to `end` inclusive."""

    start: Index
    end: Index
    step: Positive = 1

    @property
    def count(self) -> int:
        return (self.end - self.start) // self.step + 1

    def index(self, number: int) -> int:
        """The index of the sub-task with this id, which counts from 1."""
        return self.start + (number - 1) * self.step


class Layout(Value, frozen=True):
    """Slurm's way to ask for cores: so many tasks, each within one node."""

    tasks: Positive = 1
    cores_per_task: Positive = 1
    nodes: Positive | None = None
    """Exactly this many, or with `most_nodes` at least this many. If not set, as few as will do."""
    tasks_per_node: Positive | None = None
    """At most this many."""
    most_nodes: Positive | None = None
    """As many nodes as can be had at the start, up to this many."""
    tasks_implied: bool = False
    """Whether `tasks` only follows from the nodes, each of which has `tasks_per_node`, or else one."""

    @property
    def cores(self) -> int:
        return self.tasks * self.cores_per_task

    @property
    def most_cores(self) -> int:
        return self.on(self.most_nodes).cores if self.most_nodes else self.cores

    def on(self, nodes: int) -> "Layout":
        """The layout with exactly so many nodes."""
        tasks = nodes * (self.tasks_per_node or 1) if self.tasks_implied else self.tasks
        return replace(self, tasks=tasks, nodes=nodes, most_nodes=None)

    def widest(self, cores: Iterable[int], limit: int = INT32_MAX) -> "Layout":
        """The layout with its range of nodes settled, among nodes with these cores and within `limit` cores in all."""
        if not self.most_nodes:
            return self
        each = self.on(1).cores if self.tasks_implied else self.cores_per_task
        most = min(self.most_nodes, limit // each, sum(count >= each for count in cores))
        return self.on(max(self.nodes or 1, most))

    def room(self, cores: int) -> int:
        """How many tasks a node with so many cores can take."""
        return min(cores // self.cores_per_task, self.tasks_per_node or self.tasks)

    def spread(self, cores: Sequence[int]) -> list[int] | None:
        """The tasks on each node that is used, of nodes with these cores in order of preference. None if too few."""
        rooms, left = [self.room(count) for count in cores[: self.nodes]], self.tasks
        if sum(rooms) < left or (self.nodes and (len(rooms) < self.nodes or not all(rooms))):
            return None
        # With a count of nodes, all are filled to one level and the first get one more. Else each is in turn.
        level = bisect_left(range(left), left, key=lambda level: sum(min(room, level) for room in rooms)) - 1
        counts = [min(room, level) if self.nodes else 0 for room in rooms]
        left -= sum(counts)
        for position, room in enumerate(rooms):
            more = min(room - counts[position], left, 1 if self.nodes else left)
            counts[position], left = counts[position] + more, left - more
        return counts


class Inheritance(Value, frozen=True):
    """What a job's tasks take over from the process that submitted it, besides its variables and its umask."""

    limits: Limits = {}
    group: Name = ""
    """The process's current group, if that is not its account's own."""
    whole_environment: bool = False
    """The job's variables are all that it had, so the node adds none of the account's or of /etc/environment."""


class Element(Value, frozen=True):
    """A job's place in an array, whose id is that of its last job."""

    array_id: Id
    index: Count
    count: Positive
    first: Count
    last: Count
    step: Positive
    limit: Positive | None = None
    """The most jobs of the array that may run at a time."""

"""The value types that properties are made of, with their limits."""

from typing import Annotated

from msgspec import Meta, Struct

from packhorse.model.states import Unit

INT32_MAX = 2**31 - 1
MAX_SUBTASKS = 1_000_000
MAX_TASKS_PER_JOB = 100_000
MAX_LISTED = 10_000
MAX_NODE_GROUPS = 64
MAX_REQUEST_BYTES = 64 * 2**20
MAX_TEXT = 131_000  # Just under what Linux passes as one argument or variable.
BUILT_IN_GROUPS = ("ComputeNodes", "LinuxNodes")

Count = Annotated[int, Meta(ge=0, le=INT32_MAX)]
Positive = Annotated[int, Meta(ge=1, le=INT32_MAX)]
Index = Annotated[int, Meta(ge=-(2**53), le=2**53)]
Id = Annotated[int, Meta(ge=1, le=2**53)]
Seconds = Annotated[float, Meta(ge=0, le=2**53)]
Duration = Annotated[float, Meta(gt=0, le=2**53)]
Name = Annotated[str, Meta(max_length=1024)]
NodeName = Annotated[str, Meta(pattern=r"^[a-z0-9_][a-z0-9_.-]{0,62}\Z")]
GroupName = Annotated[str, Meta(pattern=r"^[^,\x00-\x1f]{1,64}\Z")]
Text = Annotated[str, Meta(max_length=MAX_TEXT)]
Names = Annotated[tuple[Name, ...], Meta(max_length=MAX_LISTED)]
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

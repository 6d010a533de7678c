"""What work has used, as its node measured it."""

from typing import Annotated

from msgspec import Meta, Struct

_Size = Annotated[int, Meta(ge=0, le=2**62)]
_Time = Annotated[float, Meta(ge=0, le=2**62)]


class ResourceUsage(Struct, kw_only=True, gc=False):
    """The use of a whole tree of processes. A figure that could not be measured is 0."""

    user_seconds: _Time = 0
    kernel_seconds: _Time = 0
    peak_memory_kb: _Size = 0
    """The most that they held at once. Shared pages count once, and pages of files do not count."""
    read_bytes: _Size = 0
    written_bytes: _Size = 0
    """Both are what passed through system calls, to files, pipes or caches."""
    gpu_seconds: _Time = 0
    """How long its GPUs were busy, added up."""
    peak_gpu_memory_kb: _Size = 0

    @property
    def cpu_seconds(self) -> float:
        return self.user_seconds + self.kernel_seconds


FIGURES = ResourceUsage.__struct_fields__
PEAKS = ("peak_memory_kb", "peak_gpu_memory_kb")


def together(*parts: ResourceUsage) -> ResourceUsage:
    """The use of work that ran at the same time."""
    return ResourceUsage(**{name: min(sum(getattr(part, name) for part in parts), 2**62) for name in FIGURES})


def in_turn(*parts: ResourceUsage) -> ResourceUsage:
    """The use of work that ran one after another."""
    total = together(*parts)
    for name in PEAKS:
        setattr(total, name, max((getattr(part, name) for part in parts), default=0))
    return total


def largest(*parts: ResourceUsage) -> ResourceUsage:
    """The highest of each figure."""
    return ResourceUsage(**{name: max((getattr(part, name) for part in parts), default=0) for name in FIGURES})

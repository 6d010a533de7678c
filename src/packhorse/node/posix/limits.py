"""A runner's view of the limits on its tasks: the memory of its cgroup, and the resource limits of a step."""

import os
import re
import resource
from collections.abc import Mapping
from contextlib import suppress

PASSED_ON = tuple(
    f"RLIMIT_{name}" for name in ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")
)
_KILLS = re.compile(rb"^oom_kill [1-9]", re.MULTILINE)


def soft_limits() -> dict[str, int]:
    """-1 is no limit, and so is any too large to be sent."""
    limits = {name: resource.getrlimit(getattr(resource, name))[0] for name in PASSED_ON}
    return {name: limit if 0 <= limit <= 2**53 else -1 for name, limit in limits.items()}


def apply(limits: Mapping[str, int]) -> None:
    """Set these soft limits, as far as the hard ones allow."""
    for name in limits.keys() & PASSED_ON:
        kind, soft = getattr(resource, name), max(limits[name], resource.RLIM_INFINITY)
        hard = resource.getrlimit(kind)[1]
        within = hard == resource.RLIM_INFINITY or 0 <= soft <= hard
        with suppress(OSError, ValueError):
            resource.setrlimit(kind, (soft if within else hard, hard))


def open_memory_events(group: str) -> int | None:
    for name in ("memory.oom_control", "memory.events") if group else ():  # Versions 1 and 2.
        with suppress(OSError):
            return os.open(f"{group}/{name}", os.O_RDONLY)
    return None


def killed_for_memory(events: int) -> bool:
    """Whether the kernel ever has killed a process in the group."""
    with suppress(OSError):
        return bool(_KILLS.search(os.pread(events, 1024, 0)))
    return False


def memory_message(megabytes: int) -> str:
    return f"it was killed for using more than its memory limit of {megabytes} MB."

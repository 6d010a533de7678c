"""A runner's view of the limits on its tasks: the memory of its cgroup, and the resource limits of a step."""

import os
import re
import resource
from collections.abc import Mapping
from contextlib import suppress

from packhorse.model.limits import PASSED_ON

_KILLS = re.compile(rb"^oom_kill [1-9]", re.MULTILINE)


def apply(limits: Mapping[str, int]) -> None:
    """Set these soft limits, as far as the hard ones allow."""
    for name in limits.keys() & PASSED_ON:
        kind, soft = getattr(resource, name), limits[name] if limits[name] >= 0 else resource.RLIM_INFINITY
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

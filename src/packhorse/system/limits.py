"""The resource limits and the umask that work inherits from whoever asked for it."""

import os
import sys
from contextlib import suppress
from functools import cache

PASSED_ON = tuple(
    f"RLIMIT_{name}" for name in ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")
)


def soft_limits() -> dict[str, int]:
    """This process's soft limits. -1 is as much as the hard limit allows, and stands for any too large to be sent."""
    if sys.platform == "win32":
        return {}
    import resource

    limits = {name: resource.getrlimit(getattr(resource, name))[0] for name in PASSED_ON}
    # A login node's hard limit on locked memory is nobody's choice for a node whose fast network needs more.
    if limits["RLIMIT_MEMLOCK"] == resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]:
        limits["RLIMIT_MEMLOCK"] = -1
    return {name: limit if 0 <= limit < 2**53 else -1 for name, limit in limits.items()}


@cache
def usual_descriptors() -> int:
    """The soft limit that this process had before it allowed itself more."""
    return soft_limits().get("RLIMIT_NOFILE", -1)


def allow_more_descriptors() -> None:
    """For a process that holds some for each node or task. Its work must not inherit the higher limit."""
    if sys.platform != "win32":
        import resource

        usual_descriptors()
        with suppress(OSError, ValueError):
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def umask() -> int:
    """This process's mask, which can be read only by setting it."""
    if sys.platform == "win32":  # Its 0 would open the files of a task on Linux to everyone.
        return 0o022
    mask = os.umask(0)
    os.umask(mask)
    return mask

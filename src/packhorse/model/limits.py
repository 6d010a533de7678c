"""The resource limits and the umask that work inherits from whoever asked for it."""

import os
import sys

PASSED_ON = tuple(
    f"RLIMIT_{name}" for name in ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")
)


def soft_limits() -> dict[str, int]:
    """-1 is no limit, and so is any too large to be sent."""
    if sys.platform == "win32":
        return {}
    import resource

    limits = {name: resource.getrlimit(getattr(resource, name))[0] for name in PASSED_ON}
    return {name: limit if 0 <= limit < 2**53 else -1 for name, limit in limits.items()}


def umask() -> int:
    """It can be read only by setting it."""
    if sys.platform == "win32":  # Its 0 would open the files of a task on Linux to everyone.
        return 0o022
    mask = os.umask(0)
    os.umask(mask)
    return mask

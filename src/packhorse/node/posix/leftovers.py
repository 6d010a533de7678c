"""Decides which of the processes that a command has left may go on for a moment.

A shell does not wait for the reader in `solve > >(gzip > out.gz)` or `exec > >(tee log)`. Killed with the command, that
reader would leave its file cut short. Spared, it meets the end of its input and exits by itself.
"""

import os
import stat
from contextlib import suppress

from packhorse.node.posix import processes

SETTLING_SECONDS = 0.5
"""A reader that has only just been forked has yet to connect itself to its pipe."""


def still_needed(pids: list[int], seconds_since_exit: float) -> list[int]:
    # The runner holds the pipe of the task's own input, which a daemon may have inherited.
    own = {_pipe(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")}
    settling = seconds_since_exit < SETTLING_SECONDS
    needed = []
    for pid in pids:
        # In this order, or a reader could connect itself and fall asleep between the two looks.
        starting = settling and processes.is_busy(pid)
        source = _pipe(f"/proc/{pid}/fd/0")
        if starting or (source is not None and source not in own):
            needed.append(pid)
    return needed


def _pipe(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        if stat.S_ISFIFO((status := os.stat(path)).st_mode):
            return status.st_dev, status.st_ino
    return None

"""Limits the memory of a runner and its tasks, where the node manager may use the cgroup controller for that.

With version 2 the limit goes on the runner's own cgroup. Version 1 has a separate hierarchy, where it gets another.
"""

import logging
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from packhorse.node.posix.cgroups import cgroups

log = logging.getLogger(__name__)


class MemoryLimits:
    def __init__(self, folder: Path) -> None:
        self._root = cgroups.node_root(folder, "memory")

    def impose(self, runner: str, cgroup: str, megabytes: int) -> str:
        """The group that the runner must be in for the limit to hold. With none, the runner watches its tasks."""
        limit, group = str(megabytes * 2**20), f"{self._root}/{runner}" if self._root else cgroup
        try:
            if self._root:
                os.makedirs(group)
                files = {"memory.limit_in_bytes": limit, "memory.memsw.limit_in_bytes": limit}
            elif cgroup:
                for above in reversed(Path(cgroup).parents[:3]):  # The delegated cgroup, the node's, and the job's.
                    (above / "cgroup.subtree_control").write_text("+memory")
                files = {"memory.max": limit, "memory.swap.max": "0"}
            else:
                raise OSError("the node manager may not make cgroups")
            memory, swap = files.items()
            Path(group, memory[0]).write_text(memory[1])
        except OSError as error:
            _complain(error.strerror or str(error))
            return ""
        with suppress(OSError):  # The kernel may not account for swap.
            Path(group, swap[0]).write_text(swap[1])
        return group

    def remove(self, runner: str) -> None:
        if self._root:
            cgroups.remove_empty(f"{self._root}/{runner}")

    def tidy(self) -> None:
        cgroups.remove_empty(self._root)


@cache
def _complain(cause: str) -> None:
    log.info("memory limits are held by watching processes, as the cgroup controller cannot be used: %s", cause)

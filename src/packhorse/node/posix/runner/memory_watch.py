"""Ends all of an attempt that has passed its memory limit."""

import math
import os
import signal
import time

from packhorse.model.protocol.messages import Outcome
from packhorse.node.posix.cgroups import limits
from packhorse.node.posix.duties import Abort, Duty
from packhorse.node.posix.process import memory, processes

_FASTEST_GROWTH_KB = 2 * 2**20
"""In a second. The next look comes before an attempt that grows this fast can have passed its limit."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 1
_PAUSE_FOR_EACH_SECOND_SPENT = 30
_CGROUP_PAUSE = 0.25


class CgroupWatch(Duty):
    """For a limit that a cgroup holds. The kernel kills only one process, and the others might wait for it for ever."""

    def __init__(self, megabytes: int, group: str, events: int) -> None:
        self._megabytes, self._group, self._events = megabytes, group, events
        self.wake_at = time.monotonic() + _CGROUP_PAUSE

    def tend(self, now: float) -> Abort | None:
        if self.wake_at == math.inf:  # The count of kills never falls again, and the epilogs must be left to run.
            return None
        if limits.killed_for_memory(self._events):
            self.wake_at = math.inf
            return _kill(processes.descendants(os.getpid()), *limits.memory_death(self._group, self._megabytes))
        self.wake_at = now + _CGROUP_PAUSE
        return None

    def close(self) -> Abort | None:
        return self.tend(0)


class MemoryWatch(Duty):
    """For a limit that no cgroup holds. It adds up the attempt's processes from time to time."""

    def __init__(self, megabytes: int) -> None:
        self._megabytes, self._limit_kb = megabytes, megabytes * 1024
        self.wake_at = time.monotonic() + _SHORTEST_PAUSE

    def tend(self, now: float) -> Abort | None:
        if now < self.wake_at:
            return None
        began, tree = time.thread_time(), processes.descendants(os.getpid())
        used = memory.held_kb(memory.statuses(tree), self._limit_kb)
        safe = min(max((self._limit_kb - used) / _FASTEST_GROWTH_KB, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self.wake_at = now + max(safe, (time.thread_time() - began) * _PAUSE_FOR_EACH_SECOND_SPENT)
        if used > self._limit_kb:
            return _kill(tree, limits.memory_message(self._megabytes), Outcome.OUT_OF_MEMORY)
        return None


def _kill(tree: list[int], message: str, outcome: Outcome) -> Abort:
    processes.send(tree, signal.SIGKILL)  # Even if it is being stopped, and so has its outcome and a grace period.
    return Abort(message, outcome)

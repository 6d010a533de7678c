"""Suspends all of an attempt's processes.

It uses signals, which need no cgroup and no privilege. The runner is a subreaper, so it finds every descendant.
"""

import math
import os
import signal

from packhorse.node.posix.duties import Duty
from packhorse.node.posix.process import processes

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 5


class Freezer(Duty):
    """It looks again and again, as a process may have forked just before its stop, or been continued by someone."""

    def __init__(self, now: float) -> None:
        self.since = self.wake_at = now
        self._pause = _SHORTEST_PAUSE
        self._stopped_before = set(filter(processes.is_stopped, processes.descendants(os.getpid())))

    def tend(self, now: float) -> None:
        if now >= self.wake_at:
            awake = [pid for pid in processes.descendants(os.getpid()) if not processes.is_stopped(pid)]
            self._stopped_before.difference_update(awake)
            # Parents stop first and go on last, or a shell would take its child's stop for a Ctrl-Z.
            processes.send(awake, signal.SIGSTOP)
            self.wake_at, self._pause = now + self._pause, min(2 * self._pause, _LONGEST_PAUSE)

    def close(self) -> None:
        self.wake_at = math.inf
        stopped = [pid for pid in processes.descendants(os.getpid()) if pid not in self._stopped_before]
        processes.send(reversed(stopped), signal.SIGCONT)

"""Measures what all the processes of an attempt use together.

The kernel adds up the CPU time and the bytes of a process when it is reaped, and the runner reaps them all. It keeps no
peak of several processes together, so that is sampled. A cgroup's own peak would count the page cache, and the jobs
that the runner has served before.
"""

import os
import re
import resource
import time
from contextlib import suppress

from msgspec.structs import replace

from packhorse.model.protocol.messages import WorkUse
from packhorse.model.usage import ResourceUsage
from packhorse.node.posix.duties import Duty
from packhorse.node.posix.process import memory, processes

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
_PAUSE_FOR_EACH_SECOND_RUN = 0.25
_PAUSE_FOR_EACH_SECOND_SPENT = 100
_FAST_MAPPING_KB = 32 * 1024
_LEAST_RATE_SECONDS = 0.5
_TRANSFERS = re.compile(rb"rchar: (\d+)\nwchar: (\d+)")


class Reaped:
    """What the kernel has counted for the runner's children, from one attempt to the next."""

    def __init__(self) -> None:
        self._files: list[int] = []
        self._taken = 0, 0
        self._runner_kb = 0
        # The kernel may not count them. Once the runner is another user, it may not open these.
        with suppress(OSError):
            self._files = [os.open(f"/proc/{part}/io", os.O_RDONLY) for part in ("self", "thread-self")]

    def is_own_peak(self, peak_kb: int) -> bool:
        """A child's peak includes what it shared with the runner before it replaced itself."""
        if peak_kb > self._runner_kb:
            self._runner_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + 1024
        return peak_kb > self._runner_kb

    def bytes_since(self, *, reset: bool) -> tuple[int, int]:
        if not self._files:
            return 0, 0
        whole, own = os.pread(self._files[0], 256, 0), os.pread(self._files[1], 256, 0).split()
        total, (read, written) = whole.split(), self._taken
        # The second look counts the first among the runner's own reads.
        now = int(total[1]) - int(own[1]) + len(whole), int(total[3]) - int(own[3])
        if reset:
            self._taken = now
        return max(0, now[0] - read), max(0, now[1] - written)


class UsageWatch(Duty):
    """Fills in an attempt's usage. One that ends before the first sample has only the peak of its largest process."""

    def __init__(self, usage: ResourceUsage, reaped: Reaped) -> None:
        self._usage, self._reaped = usage, reaped
        self._began = self._rated_at = time.monotonic()
        self.wake_at = self._began + _SHORTEST_PAUSE
        self._rated_seconds = self._rate = 0.0
        self._largest_kb = self._file_kb = 0
        self._is_mapping = False
        self._unreaped: dict[int, tuple[float, float]] = {}
        """The CPU times, as last seen, of each process whose parent will never wait for it."""

    def add(self, pid: int, used: resource.struct_rusage) -> None:
        """For a process that the runner has reaped."""
        self._usage.user_seconds += used.ru_utime
        self._usage.kernel_seconds += used.ru_stime
        self._largest_kb = max(self._largest_kb, used.ru_maxrss)
        self._unreaped.pop(pid, None)

    def tend(self, now: float) -> None:
        if now >= self.wake_at:
            began = time.thread_time()
            self._sample(self._usage.peak_memory_kb)
            pause = min(max((now - self._began) * _PAUSE_FOR_EACH_SECOND_RUN, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            self.wake_at = now + max(pause, (time.thread_time() - began) * _PAUSE_FOR_EACH_SECOND_SPENT)

    def close(self) -> None:
        usage = self._usage
        usage.read_bytes, usage.written_bytes = self._reaped.bytes_since(reset=True)
        for times in self._unreaped.values():
            _add_times(usage, times)
        # The kernel's peak catches what fell between two samples, but includes mapped files, which only those show.
        if self._reaped.is_own_peak(self._largest_kb) and not self._is_mapping:
            usage.peak_memory_kb = max(usage.peak_memory_kb, self._largest_kb - self._file_kb)

    def so_far(self, work_id: str, number: int) -> WorkUse:
        tree, held_kb = self._sample(0)
        usage, now = replace(self._usage), time.monotonic()
        usage.read_bytes, usage.written_bytes = self._reaped.bytes_since(reset=False)
        for times in (self._unreaped | {pid: processes.cpu_times(pid) for pid in tree}).values():
            _add_times(usage, times)
        for pid in tree:
            with suppress(OSError), open(f"/proc/{pid}/io", "rb", buffering=0) as file:
                if found := _TRANSFERS.match(file.read()):
                    usage.read_bytes += int(found[1])
                    usage.written_bytes += int(found[2])
        if now - self._rated_at >= _LEAST_RATE_SECONDS:
            self._rate = max(0, usage.cpu_seconds - self._rated_seconds) / (now - self._rated_at)
            self._rated_at, self._rated_seconds = now, usage.cpu_seconds
        return WorkUse(work_id, number, now - self._began, usage, held_kb, self._rate)

    def _sample(self, exact_above_kb: int) -> tuple[list[int], int]:
        pids = processes.own_descendants()
        tree = memory.statuses(pids)
        held_kb = memory.held_kb(tree, exact_above_kb)
        self._usage.peak_memory_kb = max(self._usage.peak_memory_kb, held_kb)
        file_kb = max((status.file_kb for status in tree.values()), default=0)
        self._is_mapping, self._file_kb = file_kb > self._file_kb + _FAST_MAPPING_KB, max(self._file_kb, file_kb)
        for pid in self._unreaped.keys() - tree.keys() - set(pids):
            _add_times(self._usage, self._unreaped.pop(pid))
        for pid, status in tree.items():
            if status.parent in tree and tree[status.parent].ignores_children:
                self._unreaped[pid] = max(self._unreaped.get(pid, (0, 0)), processes.cpu_times(pid))
            else:
                self._unreaped.pop(pid, None)
        return pids, held_kb


def _add_times(usage: ResourceUsage, times: tuple[float, float]) -> None:
    usage.user_seconds += times[0]
    usage.kernel_seconds += times[1]

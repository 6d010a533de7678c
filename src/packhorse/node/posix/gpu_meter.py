"""Samples the GPUs of work that lasts, in the node manager, as runners must not load the driver's library."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
from msgspec import Struct

from packhorse.model.protocol.gpus import GpuUse
from packhorse.model.usage import ResourceUsage
from packhorse.node import nvml
from packhorse.node.background import spawn
from packhorse.node.environment import ATTEMPT_VARIABLE

_FIRST_PAUSE, _LONGEST_PAUSE = 1, 5


class _Tally(Struct):
    gpus: list[str]
    began: float
    sampled: float
    """Both are on the monotonic clock, which runs on when the node manager restarts."""
    shared: bool = False
    running: bool = True
    busy_seconds: float = 0
    peak_memory_kb: int = 0


class GpuMeter:
    """A device counts for the latest work that has it, so a step's use is not also that of its batch script.

    Of a device that is shared, work counts only what its own processes use.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self._tallies: dict[str, _Tally] = {}
        self._sampler: asyncio.Task[None] | None = None

    def adopt(self, work_ids: set[str]) -> None:
        with suppress(OSError, msgspec.DecodeError):
            stored = msgspec.json.decode(self._file.read_bytes(), type=dict[str, _Tally])
            self._tallies = {work_id: tally for work_id, tally in stored.items() if work_id in work_ids}

    def watch(self, work_id: str, gpus: list[str], *, shared: bool) -> None:
        if gpus:
            self._tallies.setdefault(work_id, _Tally(gpus, time.monotonic(), time.monotonic(), shared))
            if self._sampler is None or self._sampler.done():
                self._sampler = spawn(self._keep_sampling())

    def fill_in(self, work_id: str, usage: ResourceUsage, *, ended: bool) -> None:
        if tally := self._tallies.get(work_id):
            usage.gpu_seconds, usage.peak_gpu_memory_kb = tally.busy_seconds, tally.peak_memory_kb
            tally.running &= not ended

    def forget(self, work_id: str) -> None:
        self._tallies.pop(work_id, None)

    def close(self) -> None:
        if self._sampler:
            self._sampler.cancel()

    async def _keep_sampling(self) -> None:
        while self._tallies:
            await asyncio.sleep(_FIRST_PAUSE)
            now = time.monotonic()
            running = {work_id: tally for work_id, tally in self._tallies.items() if tally.running}
            if any(_is_due(tally, now) for tally in running.values()):
                await self._sample(running, now)

    async def _sample(self, running: dict[str, _Tally], now: float) -> None:
        uses = {use.id: use for use in await asyncio.to_thread(nvml.measure)}
        since = min((tally.sampled for tally in running.values() if tally.shared), default=None)
        by_work = {} if since is None else await asyncio.to_thread(_uses_by_work, time.time() - (now - since))
        for work_id, tally in sorted(running.items(), key=lambda each: -each[1].began):
            own = by_work.get(work_id, []) if tally.shared else [uses.pop(gpu) for gpu in tally.gpus if gpu in uses]
            if tally.running and now - tally.began >= _FIRST_PAUSE / 2:  # Else it shows what ran there before.
                tally.busy_seconds += (now - tally.sampled) * sum(use.busy_percent or 0 for use in own) / 100
                tally.peak_memory_kb = max(tally.peak_memory_kb, 1024 * sum(use.used_memory_mb or 0 for use in own))
                tally.sampled = now
        with suppress(OSError):  # The disk may be full.
            self._file.write_bytes(msgspec.json.encode(self._tallies))


def _uses_by_work(since: float) -> dict[str, list[GpuUse]]:
    """A process that has dropped its variables is known by an ancestor's."""
    found: dict[str, list[GpuUse]] = {}
    for pid, use in nvml.measure_processes(since).items():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            attempts = (each.environ().get(ATTEMPT_VARIABLE) for each in (process, *process.parents()))
            found.setdefault(next(filter(None, attempts), "").rpartition(".")[0], []).append(use)
    return found


def _is_due(tally: _Tally, now: float) -> bool:
    return now - tally.sampled >= min(max((now - tally.began) / 10, _FIRST_PAUSE / 2), _LONGEST_PAUSE)

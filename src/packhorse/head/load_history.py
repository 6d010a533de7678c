"""Keeps the cluster's load over time, in three rings of fixed size. An idle cluster writes nothing."""

import asyncio
import time
from contextlib import suppress
from statistics import fmean

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from packhorse.head.commit_loop import Head
from packhorse.head.context import HeadContext
from packhorse.model.api.summaries import ClusterSummary, Load, Period
from packhorse.model.errors import Unavailable
from packhorse.model.spec.states import JobState
from packhorse.scheduler.handlers import node_admin
from packhorse.store.documents import Collection
from packhorse.store.history import summaries

SAMPLE_SECONDS = 5
STEP_SECONDS = 30
RINGS = {Period.HOUR: (STEP_SECONDS, 120), Period.DAY: (600, 144), Period.WEEK: (3600, 168)}
"""The seconds in a step, and the number of steps."""

_LOADS = Collection("loads", Load)
_AMOUNTS = Load.__struct_fields__[1:]


async def summarize(head: Head) -> ClusterSummary:
    found = await head.query(node_admin.summarize)
    found.jobs = await head.store.read(summaries.live_jobs)
    return found


async def keep_sampling(context: HeadContext) -> None:
    samples: list[Load] = []
    while True:
        await asyncio.sleep(SAMPLE_SECONDS)
        with suppress(DBAPIError, Unavailable):  # A gap in a chart is the least of a full disk's troubles.
            now, found = int(time.time()), await summarize(context.head)
            earlier, step = samples, now - now % STEP_SECONDS
            samples = [each for each in earlier if each.time == step]
            samples.append(Load(step, found.busy_cores, found.busy_gpus, found.jobs[JobState.QUEUED]))
            if earlier and earlier[0].time != step and any(each != Load(each.time) for each in earlier):
                means = (fmean(getattr(each, name) for each in earlier) for name in _AMOUNTS)
                await context.head.store.write(add, Load(earlier[0].time, *means))


def add(connection: Connection, load: Load) -> None:
    """Add one of the shortest steps to the step of each ring that it falls in."""
    for period, (seconds, steps) in RINGS.items():
        start = load.time - load.time % seconds
        key = f"{period}/{start // seconds % steps}"
        before = _LOADS.get(connection, key)
        before = before if before and before.time == start else Load(start)
        sums = (getattr(before, name) + getattr(load, name) * STEP_SECONDS / seconds for name in _AMOUNTS)
        _LOADS.put(connection, key, Load(start, *sums))


def over(connection: Connection, period: Period, now: float) -> list[Load]:
    """Every step of the period that has ended, oldest first."""
    seconds, steps = RINGS[period]
    stored = {load.time: load for load in _LOADS.items(connection, f"{period}/").values()}
    end = int(now - 3 * SAMPLE_SECONDS) // seconds * seconds  # A step is written with a sample of the next.
    return [stored.get(start) or Load(start) for start in range(end - (steps - 1) * seconds, end, seconds)]

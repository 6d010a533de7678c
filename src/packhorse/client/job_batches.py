"""Submits and awaits many jobs with few requests."""

import time

from packhorse.client.calls import LONG_POLL_SECONDS, Client, from_this_system
from packhorse.model.api import JobInfo, NewJob
from packhorse.model.api.job_batches import MAX_BATCH_JOBS, AwaitedJobs, NewJobs
from packhorse.model.errors import InvalidRequest


def create(client: Client, jobs: list[NewJob], key: str | None) -> list[int]:
    if len(jobs) > MAX_BATCH_JOBS:
        raise InvalidRequest(f"At most {MAX_BATCH_JOBS:,} jobs can be submitted together, and these are {len(jobs):,}.")
    if not jobs:
        return []
    receipt = client.change("POST", "/jobs/batch", NewJobs(jobs=[from_this_system(job) for job in jobs]), key)
    return receipt.job_ids or [receipt.job_id]  # The key may have been used first for a single job.


def wait(client: Client, job_ids: list[int], timeout: float | None) -> list[JobInfo]:
    """The jobs once all have ended, or as they stand when the time is up."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    found: dict[int, JobInfo] = {}
    for first in range(0, len(job_ids), MAX_BATCH_JOBS):
        live = job_ids[first : first + MAX_BATCH_JOBS]
        while live:
            seconds = min(max(0, deadline - time.monotonic()), LONG_POLL_SECONDS)
            asked = AwaitedJobs(ids=live, wait=seconds)
            infos = client.transport.call("POST", "/jobs/wait", list[JobInfo], asked, wait=seconds)
            found.update((info.id, info) for info in infos)
            live = [info.id for info in infos if not info.state.ended] if time.monotonic() < deadline else []
    return [found[job_id] for job_id in job_ids]

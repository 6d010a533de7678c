"""The routes that tell what jobs have held and used."""

import time

from packhorse.head.api.routing import Call, route
from packhorse.head.auth.permissions import Access
from packhorse.model.api.usage import Attempt, AttemptFilter, JobUsage
from packhorse.store import usage


@route("GET", "/jobs/{job_id}/usage", Access.SEE_JOB)
async def get_usage(call: Call, job_id: int) -> JobUsage:
    """What a job has held in each of its lives, and what its ended runs have used."""
    return await call.context.head.store.search(usage.job_usage, job_id, time.time())


@route("GET", "/jobs/{job_id}/attempts", Access.SEE_JOB)
async def list_attempts(call: Call, job_id: int, query: AttemptFilter) -> list[Attempt]:
    """A job's steps and superseded runs, or its latest runs."""
    return await call.context.head.store.read(usage.attempts, job_id, query)

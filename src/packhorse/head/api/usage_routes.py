"""The routes that tell what jobs have held and used."""

import time

from msgspec.structs import asdict

from packhorse.head.api.routing import Call, job_record, route
from packhorse.head.auth import permissions
from packhorse.head.auth.callers import Kind
from packhorse.head.auth.permissions import Access
from packhorse.model.api.results import ResultRows, RowQuery
from packhorse.model.api.usage import Attempt, AttemptFilter, JobUsage, LiveQuery, LiveUse
from packhorse.model.protocol.messages import MeasureWork, WorkUse
from packhorse.scheduler.handlers import live_use
from packhorse.store.history import results, usage


@route("GET", "/jobs/{job_id}/usage", Access.SEE_JOB)
async def get_usage(call: Call, job_id: int) -> JobUsage:
    """What a job has held in each of its lives, and what its ended runs have used."""
    return await call.context.head.store.search(usage.job_usage, job_id, time.time())


@route("GET", "/jobs/{job_id}/attempts", Access.SEE_JOB)
async def list_attempts(call: Call, job_id: int, query: AttemptFilter) -> list[Attempt]:
    """A job's steps and superseded runs, or its latest runs."""
    return await call.context.head.store.read(usage.attempts, job_id, query)


@route("GET", "/jobs/{job_id}/result-rows", Access.SEE_JOB)
async def list_result_rows(call: Call, job_id: int, query: RowQuery) -> ResultRows:
    """A row for each sub-task of a job, or of all elements of the array that has this id."""
    # A job's token or a hook may have rights to one element only.
    job = job_record(call.context, job_id)
    origin, store = job.origin_job, call.context.head.store
    whole_array = call.caller.kind is Kind.USER or (origin is not None and origin == call.caller.job_id)
    view = results.View(job_id, whole_array, permissions.owns(call.caller, job))
    if query.selects:
        return await call.context.selections.page(store, call.caller.name, view, query)
    reading = store.read if query.job else store.search  # The first page looks at every result, for its keys.
    return await reading(results.page, view, query, time.time())


@route("GET", "/live-use", Access.SEE_CLUSTER)
async def list_live_use(call: Call, query: LiveQuery) -> list[LiveUse]:
    """The use so far of each command and rank that runs, in one job or in all. A node that does not answer has none."""
    job = job_record(call.context, query.job) if query.job else None
    permissions.authorise(call.caller, Access.SEE_JOB if job else Access.USER, job)
    work = await call.context.head.query(live_use.running_work, query.job)
    answers = await call.context.links.inquire(work, MeasureWork(query.job), list[WorkUse])
    return [
        LiveUse(
            **subject._asdict(),
            **asdict(use.usage),
            subtask_id=use.number,
            node=node,
            seconds=use.seconds,
            memory_kb=use.memory_kb,
            busy_cores=use.busy_cores,
        )
        for node, uses in answers.items()
        for use in uses
        if (subject := work[node].get(use.work_id))
    ]

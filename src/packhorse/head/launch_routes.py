"""What `srun` and `salloc` ask of a job: its cores for a while, and programs launched on them."""

import asyncio
from contextlib import suppress

from packhorse.head.permissions import Access
from packhorse.head.routing import Call, route
from packhorse.model import api
from packhorse.model.api import LaunchInfo, Receipt
from packhorse.scheduler import events

_JOB = "/jobs/{job_id}"
_LAUNCH = _JOB + "/launches/{number}"


@route("POST", _JOB + "/presence", Access.OWN_JOB, audited=False, internal=True)
async def stay(call: Call, job_id: int, body: api.Presence) -> api.Allocation:
    """Say that a client is still there, and learn whether its job has its cores."""
    allocation: api.Allocation = await call.site.head.ask(events.Stay(job_id, body.launch))
    return allocation


@route("POST", _JOB + "/release", Access.OWN_JOB, internal=True)
async def release_job(call: Call, job_id: int, body: api.Release) -> Receipt:
    """End a job's AllocationOnly task."""
    return await call.change(events.ReleaseJob(job_id, call.user, body.exit_status))


@route("POST", _JOB + "/launches", Access.OWN_JOB, internal=True)
async def create_launch(call: Call, job_id: int, body: api.NewLaunch) -> Receipt:
    """Set cores aside for a launch. The receipt's `step_id` is its number."""
    return await call.change(events.CreateLaunch(job_id, call.user, body))


@route("POST", _LAUNCH + "/start", Access.OWN_JOB, internal=True)
async def start_launch(call: Call, job_id: int, number: int) -> Receipt:
    """Start the tasks of a launch."""
    return await call.change(events.StartLaunch(job_id, call.user, number))


@route("POST", _LAUNCH + "/cancel", Access.STOP_JOB, internal=True)
async def cancel_launch(call: Call, job_id: int, number: int, body: api.LaunchStop) -> Receipt:
    """Begin to cancel a launch."""
    return await call.change(events.CancelLaunch(job_id, call.user, number, body.force))


@route("GET", _LAUNCH, Access.OWN_JOB, internal=True)
async def get_launch(call: Call, job_id: int, number: int, query: api.Wait) -> LaunchInfo:
    """Show a launch, or wait until one more of its tasks has ended. It is forgotten when the job's task ends."""
    head = call.site.head
    with head.watching(f"{job_id}.{number}") as news:
        launch: LaunchInfo = await head.ask(events.DescribeLaunch(job_id, number))
        if query.wait and not launch.ended:
            with suppress(TimeoutError):
                await asyncio.wait_for(news.wait(), query.wait)
            launch = await head.ask(events.DescribeLaunch(job_id, number))
    return launch

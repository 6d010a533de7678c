"""What `srun`, `salloc` and MPI's launchers ask of a job: its cores for a while, and steps on them."""

import asyncio
from contextlib import aclosing, suppress

from packhorse.head.api.routing import Bytes, Call, route
from packhorse.head.auth.permissions import Access
from packhorse.head.nodes import outputs
from packhorse.model import api
from packhorse.model.api import Receipt, StepInfo
from packhorse.scheduler import events
from packhorse.scheduler.handlers import client_liveness, step_requests
from packhorse.store import recovery

_JOB = "/jobs/{job_id}"
_STEP = _JOB + "/steps/{step_id}"


@route("POST", _JOB + "/presence", Access.OWN_JOB, audited=False, internal=True)
async def stay(call: Call, job_id: int, body: api.Presence) -> api.Allocation:
    """Say that a client is still there, and learn whether its job has its cores."""
    return await call.context.head.query(client_liveness.stay, job_id, body.step_number)


@route("POST", _JOB + "/release", Access.OWN_JOB, internal=True)
async def release_job(call: Call, job_id: int, body: api.Release) -> Receipt:
    """End a job's AllocationOnly task."""
    return await call.change(events.ReleaseJob(job_id, call.user, body.exit_status))


@route("POST", _JOB + "/steps", Access.OWN_JOB, internal=True)
async def create_step(call: Call, job_id: int, body: api.NewStep) -> Receipt:
    """Set cores aside for a step."""
    return await call.change(events.CreateStep(job_id, call.user, body))


@route("POST", _STEP + "/start", Access.OWN_JOB, internal=True)
async def start_step(call: Call, job_id: int, step_id: str) -> Receipt:
    """Start the ranks of a step."""
    return await call.change(events.StartStep(job_id, call.user, step_id))


@route("POST", _JOB + "/remote-shells", Access.OWN_JOB, internal=True)
async def start_remote_shell(call: Call, job_id: int, body: api.RemoteShell) -> Receipt:
    """Start a step that runs a shell line on another node of a running task."""
    return await call.change(events.StartRemoteShell(job_id, call.user, body))


@route("POST", "/logins", Access.NODE, audited=False, internal=True)
async def admit_login(call: Call, body: api.Login) -> Receipt:
    """Start a step on the calling node for a login to join, if its user has a task there that began on another."""
    return await call.change(events.AdmitLogin(call.caller.name, body.user))


@route("POST", _STEP + "/cancel", Access.STOP_JOB, internal=True)
async def cancel_step(call: Call, job_id: int, step_id: str, body: api.StepStop) -> Receipt:
    """Begin to cancel a step."""
    return await call.change(events.CancelStep(job_id, call.user, step_id, body.force))


@route("GET", _STEP, Access.OWN_JOB, internal=True)
async def get_step(call: Call, job_id: int, step_id: str, query: api.Wait) -> StepInfo:
    """Show a step, or wait until one more of its ranks has ended. It is forgotten when its task ends."""
    head = call.context.head
    news = head.next_end(f"{job_id}.{step_id}")
    step = await head.query(step_requests.describe, job_id, step_id)
    if query.wait and not step.ended:
        with suppress(TimeoutError):
            await asyncio.wait_for(news.wait(), query.wait)
        step = await head.query(step_requests.describe, job_id, step_id)
    return step


@route("GET", _STEP + "/output", Access.OWN_JOB, internal=True)
async def get_step_output(call: Call, job_id: int, step_id: str, query: api.OutputQuery) -> Bytes:
    """The output of a captured step that has ended."""
    step = await call.context.head.store.read(recovery.load_step, job_id, step_id)
    if step.attached or (result := step.result) is None:
        return
    if captured := result.stderr if query.stderr else result.stdout:
        subject, node, work_id = f"A step of job {job_id}", step.places[0], step.ranks[0].work_id
        stream = outputs.Stream(subject, node, work_id, result.number, query.stderr, captured.size, captured.excerpt)
        async with aclosing(call.context.outputs.read(stream, query.offset)) as chunks:
            async for chunk in chunks:
                yield chunk


# An upgrade kills no task, and a task may be an `srun` of the release before, which knows steps by these paths.
route("POST", _JOB + "/launches", Access.OWN_JOB, internal=True)(create_step)
route("GET", _JOB + "/launches/{step_id}", Access.OWN_JOB, internal=True)(get_step)
route("POST", _JOB + "/launches/{step_id}/start", Access.OWN_JOB, internal=True)(start_step)
route("POST", _JOB + "/launches/{step_id}/cancel", Access.STOP_JOB, internal=True)(cancel_step)

"""A run's page, with its output."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiohttp import web

from packhorse.head.api import job_routes as native
from packhorse.head.api.routing import send_stream
from packhorse.head.api.summary_routes import get_timeline
from packhorse.model import api
from packhorse.model.api import Result
from packhorse.model.errors import OutputMissing
from packhorse.web.views.jobs import job_of, job_page
from packhorse.web.visits import Page, Visit, is_update, page

SHOWN_BYTES = 128 * 1024
_LISTED = 20
_RUN = "/jobs/{job_id}/tasks/{task_id}/{subtask_id}"


@page("/jobs/{job_id}/output")
async def latest_output(visit: Visit, job_id: int) -> Page | web.Response:
    """The output of the run that has been under way longest, or else of the one that ended last."""
    spans = await visit.ask(get_timeline, job_id)
    if not spans:
        return job_page(visit, await job_of(visit, job_id), "job_output.html", {"run": None})
    if is_update(visit.request):
        return await run_page(visit, job_id, spans[0].task_id, spans[0].subtask_id)
    # At its own address, the run stays on the page when another becomes the latest.
    place = _RUN.format(job_id=job_id, task_id=spans[0].task_id, subtask_id=spans[0].subtask_id)
    return web.Response(status=303, headers={"Location": place})


@page(_RUN)
async def run_page(visit: Visit, job_id: int, task_id: int, subtask_id: int) -> Page:
    job, task = await job_of(visit, job_id), await visit.ask(native.get_task, job_id, task_id)
    run = await visit.ask(native.get_subtask, job_id, task_id, subtask_id)
    wanted = [False, True][: 1 + task.spec.split_streams] if visit.may(native.get_output, job_id) else []
    values = {
        "task": task,
        "run": run,
        "streams": [(stderr, *await _shown(visit, job_id, run, stderr)) for stderr in wanted],
        "others": (await visit.ask(get_timeline, job_id))[:_LISTED],
    }
    return job_page(visit, job, "job_output.html", values)


@page(_RUN + "/output")
async def whole_output(visit: Visit, job_id: int, task_id: int, subtask_id: int) -> web.StreamResponse:
    run = await visit.ask(native.get_subtask, job_id, task_id, subtask_id)
    stderr = bool(visit.text("stderr"))
    name = f"{job_id}.{task_id}.{subtask_id}.{'err' if stderr else 'out'}"
    headers = {"Content-Disposition": f'attachment; filename="{name}"', "X-Content-Type-Options": "nosniff"}
    chunks = _output(visit, job_id, run, api.OutputQuery(stderr=stderr))
    return await send_stream(visit.request, chunks, headers | {"Cache-Control": "no-store"})


async def _shown(visit: Visit, job_id: int, run: Result, stderr: bool) -> tuple[bytes, bool, str]:
    """The end of a stream, whether that is all of it, and what is missing."""
    try:
        return *await _end_of(visit, job_id, run, stderr), ""
    except OutputMissing as error:
        return run.error_output if stderr else run.output, True, str(error)


async def _end_of(visit: Visit, job_id: int, run: Result, stderr: bool) -> tuple[bytes, bool]:
    size = run.error_output_size if stderr else run.output_size  # It is 0 until the run has ended.
    offset, data = max(0, size - SHOWN_BYTES), b""
    async with aclosing(_output(visit, job_id, run, api.OutputQuery(stderr=stderr, offset=offset))) as chunks:
        async for chunk in chunks:
            data += chunk
            if len(data) > SHOWN_BYTES and not size:
                break
        else:
            return data, not offset
    peek = _output(visit, job_id, run, api.OutputQuery(stderr=stderr, peek=True))
    return b"".join([chunk async for chunk in peek]), False


def _output(visit: Visit, job_id: int, run: Result, query: api.OutputQuery) -> AsyncGenerator[bytes, None]:
    return visit.stream(native.get_output, job_id, run.task_id, run.subtask_id, query)

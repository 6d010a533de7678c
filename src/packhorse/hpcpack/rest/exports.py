"""`Render=HpcJobXml`: a job or a task as the XML from which a copy can be made."""

import asyncio
from collections.abc import Mapping

from aiohttp import web
from msgspec.structs import replace

from packhorse.head import job_routes as native
from packhorse.hpcpack import jobxml, xmltree
from packhorse.hpcpack.rest.exchange import Exchange
from packhorse.hpcpack.xmlvalues import shown
from packhorse.model.api import PAGE_SIZE, JobInfo, Page, TaskInfo
from packhorse.model.errors import InvalidRequest
from packhorse.model.specs import TaskSpec, unit_of
from packhorse.model.states import TaskType


def is_asked(exchange: Exchange) -> bool:
    render = exchange.query.get("render", "").strip()
    if render.lower() not in ("", "restproprender", "hpcjobxml"):
        raise InvalidRequest(f"Render cannot be {render[:100]!r}. Expected RestPropRender or HpcJobXml.")
    return render.lower() == "hpcjobxml"


async def whole_job(exchange: Exchange, job: JobInfo) -> web.Response:
    specs: list[TaskSpec] = []
    while page := await exchange.native(native.list_tasks, job.id, Page(after=len(specs))):
        specs += [await _with_inputs(exchange, task) for task in page]
    return _response(await asyncio.to_thread(jobxml.write_job, job, specs))


async def whole_task(exchange: Exchange, job: JobInfo, task: TaskInfo) -> web.Response:
    spec = await _with_inputs(exchange, task)
    return _response(await asyncio.to_thread(jobxml.write_task, spec, unit_of(job.spec, [spec])))


def excerpt(name: str, values: Mapping[str, str]) -> web.Response:
    attributes = {"Version": jobxml.VERSION} | {key: shown(text) for key, text in values.items()}
    return _response(xmltree.serialize(xmltree.Element(name, attributes | {"xmlns": jobxml.NAMESPACE})))


async def _with_inputs(exchange: Exchange, task: TaskInfo) -> TaskSpec:
    """The head lists a task's inputs only with its sub-tasks."""
    inputs: list[str] = []
    while task.spec.type is TaskType.SWEEP and len(inputs) < task.counts.total:
        page = Page(after=len(inputs), limit=PAGE_SIZE if inputs else 1)
        subtasks = await exchange.native(native.list_subtasks, task.job_id, task.id, page)
        if not subtasks or subtasks[0].input is None:
            break
        inputs += (subtask.input or "" for subtask in subtasks)
    return replace(task.spec, inputs=inputs)


def _response(document: bytes) -> web.Response:
    _declaration, _, root = document.partition(b"\n")
    return web.Response(body=root, content_type="application/xml", charset="utf-8")

"""`Render=HpcJobXml`: a job or a task as the XML from which a copy can be made."""

from collections.abc import Mapping

from aiohttp import web

from packhorse.head.api import whole_specs
from packhorse.hpcpack.rest.exchange import Exchange
from packhorse.hpcpack.xml import jobxml, tree
from packhorse.hpcpack.xml.values import shown
from packhorse.model.api import JobInfo, TaskInfo
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.specs import unit_of
from packhorse.system.turns import on_thread


def is_asked(exchange: Exchange) -> bool:
    render = exchange.query.get("render", "").strip()
    if render.lower() not in ("", "restproprender", "hpcjobxml"):
        raise InvalidRequest(f"Render cannot be {render[:100]!r}. Expected RestPropRender or HpcJobXml.")
    return render.lower() == "hpcjobxml"


async def whole_job(exchange: Exchange, job: JobInfo) -> web.Response:
    specs = await whole_specs.task_specs(exchange, job.id)
    return _response(await on_thread(jobxml.write_job, job, specs))


async def whole_task(exchange: Exchange, job: JobInfo, task: TaskInfo) -> web.Response:
    spec = await whole_specs.with_inputs(exchange, task)
    return _response(await on_thread(jobxml.write_task, spec, unit_of(job.spec, [spec])))


def excerpt(name: str, values: Mapping[str, str]) -> web.Response:
    attributes = {"Version": jobxml.VERSION} | {key: shown(text) for key, text in values.items()}
    return _response(tree.serialize(tree.Element(name, attributes | {"xmlns": jobxml.NAMESPACE})))


def _response(document: bytes) -> web.Response:
    _declaration, _, root = document.partition(b"\n")
    return web.Response(body=root, content_type="application/xml", charset="utf-8")

"""The routes of the variables and custom properties of jobs and tasks."""

from functools import partial

from packhorse.head.api import job_routes as native
from packhorse.hpcpack.rest import bodies, values
from packhorse.hpcpack.rest.exchange import Exchange, endpoint
from packhorse.hpcpack.rest.job_routes import JOB, OLD_JOB, job_info
from packhorse.hpcpack.rest.replies import Properties
from packhorse.hpcpack.rest.task_routes import OLD_TASK, TASK
from packhorse.model.api import JobChange, TaskChange


async def _get(field: str, exchange: Exchange, job_id: int, task_id: int | None = None) -> Properties:
    """The pairs that the query names, or else all. A name's letter case counts only where two differ by it."""
    owner = await (job_info(exchange, job_id) if task_id is None else exchange.ask(native.get_task, job_id, task_id))
    pairs = getattr(owner.spec, field)
    spellings, typed = values.spellings(pairs), values.listed(exchange.query.get("names", ""))
    names = [name if name in pairs else spellings.get(name.lower(), name) for name in typed]
    return Properties({name: pairs.get(name) or "" for name in names or pairs})


async def _set(field: str, exchange: Exchange, job_id: int, task_id: int | None = None) -> None:
    """An empty value removes its name."""
    fields = {field: {name: value or None for name, value in await exchange.read(bodies.pairs)}}
    if task_id is None:
        await exchange.ask(native.modify_job, job_id, JobChange(spec=fields))
    else:
        await exchange.ask(native.modify_task, job_id, task_id, TaskChange(spec=fields))


_ENDINGS = {"env": ("/envVariables", "/EnvVariables"), "custom_properties": ("/customProperties", "/CustomProperties")}
for _field, (_ending, _old_ending) in _ENDINGS.items():
    for _path, _old_path, _guard in ((JOB, OLD_JOB, native.modify_job), (TASK, OLD_TASK, native.modify_task)):
        endpoint("GET", _path + _ending, _old_path + _old_ending)(partial(_get, _field))
        endpoint("POST", _path + _ending, _old_path + _old_ending, guard=_guard)(partial(_set, _field))

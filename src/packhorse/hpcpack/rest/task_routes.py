"""The routes of tasks and sub-tasks."""

from aiohttp import web
from msgspec.structs import replace

from packhorse.head.api import job_routes as native
from packhorse.hpcpack.rest import bodies, changes, exports, listing, views
from packhorse.hpcpack.rest.exchange import Exchange, endpoint
from packhorse.hpcpack.rest.job_routes import JOB, OLD_JOB, job_info
from packhorse.hpcpack.rest.listing import Paging
from packhorse.hpcpack.rest.replies import Properties, Rows
from packhorse.hpcpack.rest.views import TaskView
from packhorse.hpcpack.specs import NO_TASK
from packhorse.model.api import TaskAction, TaskChange
from packhorse.model.api.searches import BY_ID, TaskSearch
from packhorse.model.errors import InvalidRequest, NoSuchTask, NotFound
from packhorse.model.spec import grammar
from packhorse.model.spec.specs import TaskSpec
from packhorse.model.spec.states import TaskState, TaskType
from packhorse.system.turns import on_thread

TASK, OLD_TASK = JOB + "/tasks/{task_id}", OLD_JOB + "/Task/{task_id}"
_SUBTASK, _OLD_SUBTASK = TASK + "/subtasks/{subtask_id}", OLD_TASK + "/SubTask/{subtask_id}"
_FILTERS = {
    "TaskState": listing.several(grammar.choice(TaskState)),
    "TaskStates": listing.several(grammar.choice(TaskState)),
    "TaskIds": listing.several(grammar.INTEGER),
    "TaskInstanceIds": listing.several(grammar.INTEGER),
    "ChangeTimeFrom": listing.SINCE,
}


@endpoint("GET", JOB + "/tasks", OLD_JOB + "/Tasks")
async def list_tasks(exchange: Exchange, job_id: int) -> Rows:
    job, query = await job_info(exchange, job_id), exchange.query
    names = listing.chosen(query, views.TASK_NAMES, "task", views.TASK_DEFAULTS)
    wanted, paging = listing.parse_filter(query.get("$filter", ""), _FILTERS), Paging.asked(query)
    if "TaskState" in wanted and "TaskStates" in wanted:
        raise InvalidRequest("$filter can have TaskState or TaskStates, but not both.")
    sort = views.sort_key(TaskSpec, query.get("sorttasksby", ""))
    last_task, last_subtask = paging.last if sort == BY_ID else (0, 0)
    search = TaskSearch(
        expand=listing.switch(query, "expandParametric") is not False,
        state=wanted.get("TaskState") or wanted.get("TaskStates", []),
        task=wanted.get("TaskIds", []),
        subtask=wanted.get("TaskInstanceIds", []),
        changed_since=wanted.get("ChangeTimeFrom"),
        sort=sort,
        descending=paging.ascending is False,
        last_task=last_task,
        last_subtask=last_subtask,
        offset=0 if last_task else paging.offset,
        limit=paging.limit,
        count=paging.counted,
    )
    found = await exchange.ask(native.search_tasks, job_id, search)
    tasks = {task.id: task for task in found.tasks}
    shown = (views.task_values(TaskView(job, tasks[row.task_id], row.subtask), names) for row in found.rows)
    ids = [(row.task_id, row.subtask.subtask_id if row.subtask else 0) for row in found.rows] or [(0, 0)]
    return paging.page(await on_thread(lambda: list(shown)), found.more, found.total, ids[-1])


@endpoint("POST", JOB + "/tasks", OLD_JOB + "/Tasks", guard=native.add_task)
async def add_task(exchange: Exchange, job_id: int) -> int:
    pairs, job = await exchange.read(bodies.pairs), await job_info(exchange, job_id)
    spec = replace(NO_TASK, **changes.of_task(pairs, NO_TASK, job.spec))
    return (await exchange.ask(native.add_task, job_id, spec)).task_id


@endpoint("GET", TASK, OLD_TASK)
@endpoint("GET", _SUBTASK, _OLD_SUBTASK)
async def get_task(
    exchange: Exchange, job_id: int, task_id: int, subtask_id: int | None = None
) -> Properties | web.Response:
    view = await _view(exchange, job_id, task_id, subtask_id)
    if exports.is_asked(exchange) and not exchange.query.get("properties"):
        return await exports.whole_task(exchange, view.job, view.task)
    shown = views.task_values(view, listing.chosen(exchange.query, views.TASK_NAMES, "task"))
    return exports.excerpt("Task", shown) if exports.is_asked(exchange) else Properties(shown)


@endpoint("PUT", TASK, OLD_TASK, guard=native.modify_task)
@endpoint("PUT", _SUBTASK, _OLD_SUBTASK, guard=native.modify_task)
async def change_task(exchange: Exchange, job_id: int, task_id: int, subtask_id: int | None = None) -> None:
    """A change to a sub-task is a change to its task."""
    pairs, view = await exchange.read(bodies.pairs), await _view(exchange, job_id, task_id, subtask_id)
    fields = changes.of_task(pairs, view.task.spec, view.job.spec)
    await exchange.ask(native.modify_task, job_id, task_id, TaskChange(spec=fields))


@endpoint("POST", TASK + "/cancel", OLD_TASK + "/Cancel", guard=native.cancel_task)
@endpoint("POST", _SUBTASK + "/cancel", _OLD_SUBTASK + "/Cancel", guard=native.cancel_task)
async def cancel_task(exchange: Exchange, job_id: int, task_id: int, subtask_id: int | None = None) -> None:
    force, message = bool(listing.switch(exchange.query, "forced")), await exchange.read(bodies.message)
    how = TaskAction(subtask=subtask_id, force=force, message=message, fail_running=True)
    await exchange.ask(native.cancel_task, job_id, task_id, how)


@endpoint("POST", TASK + "/finish", guard=native.finish_task)
@endpoint("POST", _SUBTASK + "/finish", guard=native.finish_task)
async def finish_task(exchange: Exchange, job_id: int, task_id: int, subtask_id: int | None = None) -> None:
    how = TaskAction(subtask=subtask_id, message=await exchange.read(bodies.message))
    await exchange.ask(native.finish_task, job_id, task_id, how)


@endpoint("POST", TASK + "/requeue", OLD_TASK + "/Requeue")
@endpoint("POST", _SUBTASK + "/requeue", _OLD_SUBTASK + "/Requeue")
async def requeue_task(exchange: Exchange, job_id: int, task_id: int, subtask_id: int | None = None) -> None:
    await exchange.ask(native.requeue_task, job_id, task_id, TaskAction(subtask=subtask_id))


async def _view(exchange: Exchange, job_id: int, task_id: int, subtask_id: int | None) -> TaskView:
    view = TaskView(await job_info(exchange, job_id), await exchange.ask(native.get_task, job_id, task_id))
    if subtask_id is not None:
        try:
            run = await exchange.ask(native.get_subtask, job_id, task_id, subtask_id)
        except NotFound as error:
            if view.task.spec.type.per_resource and not view.job.state.ended:  # Clients retry on these very words.
                raise NoSuchTask(f"{error} It may be that the specified subtask has not been expanded yet.") from None
            raise
        view.subtask = None if view.task.spec.type is TaskType.BASIC else run
    return view

"""Tasks as they were asked for, from which a copy can be made."""

from packhorse.head.api.job_routes import get_whole_task, list_tasks
from packhorse.head.api.routing import Call
from packhorse.model.api import Page, TaskInfo
from packhorse.model.spec.specs import TaskSpec
from packhorse.model.spec.states import TaskType


async def all_tasks(call: Call, job_id: int) -> list[TaskInfo]:
    tasks: list[TaskInfo] = []
    while page := await call.ask(list_tasks, job_id, Page(after=len(tasks))):
        tasks += page
    return tasks


async def task_specs(call: Call, job_id: int) -> list[TaskSpec]:
    return [await with_inputs(call, task) for task in await all_tasks(call, job_id)]


async def with_inputs(call: Call, task: TaskInfo) -> TaskSpec:
    if task.spec.type is not TaskType.SWEEP:
        return task.spec
    whole: TaskInfo = await call.ask(get_whole_task, task.job_id, task.id)
    return whole.spec

"""Tasks as they were asked for, from which a copy can be made."""

from msgspec.structs import replace

from packhorse.head.api.job_routes import list_subtasks, list_tasks
from packhorse.head.api.routing import Call
from packhorse.model.api import PAGE_SIZE, Page, TaskInfo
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
    """The head lists a task's inputs only with its sub-tasks."""
    inputs: list[str] = []
    while task.spec.type is TaskType.SWEEP and len(inputs) < task.counts.total:
        page = Page(after=len(inputs), limit=PAGE_SIZE if inputs else 1)
        subtasks = await call.ask(list_subtasks, task.job_id, task.id, page)
        if not subtasks or subtasks[0].input is None:
            break
        inputs += (subtask.input or "" for subtask in subtasks)
    return replace(task.spec, inputs=inputs)

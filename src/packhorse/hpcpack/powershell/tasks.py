"""The cmdlets for tasks."""

from packhorse.client.calls import Client
from packhorse.hpcpack import ids
from packhorse.hpcpack.job import new_task
from packhorse.hpcpack.powershell.cmdlets import BY_NAME, ID, JOB_IDS, Call, Cmdlet, Parameter, Target, file, several
from packhorse.hpcpack.powershell.jobs import STOP_PARAMETERS
from packhorse.hpcpack.powershell.objects import write_job, write_task
from packhorse.hpcpack.powershell.parameters import as_flags, merged, parameter_for, parameters_of
from packhorse.hpcpack.specs import overridden
from packhorse.hpcpack.syntax import some_of
from packhorse.model import api
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec import grammar
from packhorse.model.spec.properties import properties
from packhorse.model.spec.specs import TaskSpec
from packhorse.model.spec.states import TaskState


def _add(call: Call) -> None:
    values, arguments = call.values, as_flags(TaskSpec, call.values)
    if not values.get("CommandLine") and "TaskFile" not in values:
        raise InvalidRequest("A task needs -CommandLine or -TaskFile.")
    arguments.command = [values["CommandLine"]] if values.get("CommandLine") else []

    def add(client: Client, job: str) -> None:
        task, notes = new_task(client, int(job), arguments)
        call.note(notes)
        task = overridden(task, {"custom_properties": merged(values.get("CustomProperties", []))})
        call.note(client.add_task(int(job), task).notes)
        write_job(client, client.job(int(job), explain=True))

    call.each(call.named("JobId"), add)


def _get(call: Call) -> None:
    values, states = call.values, call.values.get("State", list(TaskState))
    if "SubTaskId" in values and "TaskId" not in values:
        raise InvalidRequest("-SubTaskId needs -TaskId.")

    def show(client: Client, task: api.TaskInfo, subtask: api.Result | None = None) -> None:
        if (subtask or task.result or task).state in states:
            write_task(client, task, subtask)

    def show_all(client: Client, job: str) -> None:
        for task in client.tasks(int(job)):
            show(client, task)
            if task.counts.total and not task.result:
                for subtask in client.subtasks(task.job_id, task.id):
                    show(client, task, subtask)

    def show_named(client: Client, job: str) -> None:
        for task in (client.task(int(job), task_id) for task_id in values["TaskId"]):
            for number in values.get("SubTaskId", [None]):
                show(client, task, number and client.subtask(task.job_id, task.id, number))

    call.each(call.named("JobId"), show_named if "TaskId" in values else show_all)


def _stop(call: Call) -> None:
    values = call.values

    def stop(client: Client, name: str) -> None:
        job_id, task_id, number = ids.task_id(name)
        how = api.TaskAction(subtask=number, force=values.get("Force", False), message=values.get("Message", ""))
        client.act_on_task(job_id, task_id, "finish" if values.get("State") == "Finished" else "cancel", how)
        write_task(client, client.task(job_id, task_id), client.subtask(job_id, task_id, number) if number else None)

    endings = [f".{number}" for number in values.get("SubTaskId", ())] or [""]
    targets = call.targets or [
        Target(f"{values['JobId']}.{task_id}{ending}") for task_id in values["TaskId"] for ending in endings
    ]
    # Get-HpcTask lists a sweep with its sub-tasks, and they stop with it.
    listed = set(targets)
    call.each((each for each in targets if Target(each.id.rpartition(".")[0], each.scheduler) not in listed), stop)


CMDLETS = {
    "Add-HpcTask": Cmdlet(
        _add,
        "Add a task to a job, and return the job.",
        {
            "JobId": JOB_IDS,
            "CommandLine": Parameter(grammar.TEXT, "The shell line to run."),
            **parameters_of(TaskSpec),
            "CustomProperties": parameter_for(properties(TaskSpec)["custom_properties"]),  # `job add` has no flag.
            "TaskFile": file("Task XML to start from. The other parameters override it."),
        },
        "Job",
    ),
    "Get-HpcTask": Cmdlet(
        _get,
        "Get a job's tasks and their sub-tasks.",
        {
            "JobId": JOB_IDS,
            "TaskId": several("Only these tasks, without their sub-tasks.", ID),
            "SubTaskId": several("These sub-tasks instead of their task.", ID),
            "State": Parameter(some_of(TaskState), "Only those in these states.", "string[]", joined=True),
        },
        "Job",
    ),
    "Stop-HpcTask": Cmdlet(
        _stop,
        "Cancel or finish tasks or sub-tasks.",
        {
            "JobId": Parameter(ID, "The id of their job.", binding=JOB_IDS.binding),
            "TaskId": several("The ids of tasks within the job.", ID, BY_NAME),
            "SubTaskId": several("Only these sub-tasks.", ID, "ParameterSetName = 'Name'"),
            **STOP_PARAMETERS,
        },
        "Task",
    ),
}

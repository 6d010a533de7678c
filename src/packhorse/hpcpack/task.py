"""The `task` command."""

import sys
from functools import partial
from typing import Literal

from packhorse.hpcpack import ids, layouts
from packhorse.hpcpack.syntax import Arguments, Flag, Subcommand
from packhorse.hpcpack.tool import EXPORT_FLAGS, connect, on_demand
from packhorse.model import api
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec import grammar


def _act(action: Literal["cancel", "finish", "requeue"], arguments: Arguments) -> None:
    job_id, task_id, number = ids.task_id(arguments.operands[0])
    values = arguments.values
    how = api.TaskAction(subtask=number, force=values.get("force", False), message=values.get("message", ""))
    connect(arguments).act_on_task(job_id, task_id, action, how)


def _view(arguments: Arguments) -> None:
    job_id, task_id, number = ids.task_id(arguments.operands[0])
    client = connect(arguments)
    task = client.task(job_id, task_id)
    subtask = client.subtask(job_id, task_id, number) if number else None
    if arguments.values.get("peekoutput"):
        run = subtask or task.result
        if run is None:
            raise InvalidRequest(f"Task {job_id}.{task_id} has sub-tasks. Name one, as in {job_id}.{task_id}.1.")
        sys.stdout.buffer.writelines(client.output(job_id, run, api.OutputQuery(peek=True)))
        sys.stdout.buffer.write(run.error_output)
    elif arguments.values.get("detailed"):
        layouts.print_fields(layouts.detailed_task_fields(task, subtask))
    else:
        layouts.print_fields(layouts.task_fields(task, subtask))


_ID = "JOB.TASK[.SUBTASK]"
_MESSAGE = {"message": Flag(grammar.TEXT, "Why, for the task's error message.")}

SUBCOMMANDS = {
    "cancel": Subcommand(
        partial(_act, "cancel"),
        "Cancel a task or a sub-task.",
        _ID,
        {"force": Flag(grammar.BOOLEAN, "Skip the grace period."), **_MESSAGE},
    ),
    "finish": Subcommand(
        partial(_act, "finish"), "Stop a task or a sub-task, and count it as Finished.", _ID, _MESSAGE
    ),
    "requeue": Subcommand(partial(_act, "requeue"), "Run a task or a sub-task of a running job again.", _ID),
    "export": Subcommand(on_demand("jobfiles", "export_task"), "Write a task as XML.", "JOB.TASK", EXPORT_FLAGS),
    "view": Subcommand(
        _view,
        "Show a task or a sub-task.",
        _ID,
        {
            "detailed": Flag(grammar.BOOLEAN, "Show every property."),
            "peekoutput": Flag(grammar.BOOLEAN, "Show only its output: while it runs, the last 4 KiB."),
        },
    ),
}

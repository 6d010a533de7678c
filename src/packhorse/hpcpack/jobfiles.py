"""The parts of `job` and `task` that use XML files. They import this module only when they need it."""

import os
import sys

from packhorse.client.calls import Client
from packhorse.hpcpack import ids
from packhorse.hpcpack.syntax import Arguments
from packhorse.hpcpack.tool import connect
from packhorse.hpcpack.xml import jobxml, tree
from packhorse.model import text
from packhorse.model.api import TaskInfo
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.specs import TaskSpec, unit_of
from packhorse.model.spec.states import TaskType, Unit


def load_job(path: str) -> jobxml.JobFile:
    return jobxml.current(tree.load(path, jobxml.read_job))


def load_task(path: str, unit: Unit | None) -> jobxml.TaskFile:
    return tree.load(path, lambda document: jobxml.read_task(document, unit))


def export_job(arguments: Arguments) -> None:
    job_id, client = ids.job_id(arguments.operands[0]), connect(arguments)
    job = text.for_document(client.job(job_id))
    _save(arguments, jobxml.write_job(job, [_whole_spec(client, task) for task in client.tasks(job_id)]))


def export_task(arguments: Arguments) -> None:
    job_id, task_id, number = ids.task_id(arguments.operands[0])
    if number:
        raise InvalidRequest(f"A sub-task cannot be exported. Its task is {job_id}.{task_id}.")
    client = connect(arguments)
    task = _whole_spec(client, client.task(job_id, task_id))
    _save(arguments, jobxml.write_task(task, unit_of(client.job(job_id).spec, [task])))


def _whole_spec(client: Client, task: TaskInfo) -> TaskSpec:
    if task.spec.type is TaskType.SWEEP:
        task = client.transport.call("GET", f"/jobs/{task.job_id}/tasks/{task.id}/whole", TaskInfo)
    return text.for_document(task.spec)


def _save(arguments: Arguments, document: bytes) -> None:
    if not (path := arguments.values.get("file")):
        sys.stdout.buffer.write(document + b"\n")
        return
    # A job's variables may hold secrets.
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(document)

"""Says in plain words why a job waits, or why it ended as it did."""

import shlex
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING

from packhorse.cli.display import elapsed, printable, tally
from packhorse.client.calls import Client
from packhorse.model.api import JobInfo, Result, TaskInfo
from packhorse.model.errors import NotAllowed, NotFound
from packhorse.model.ranges import RangeSet
from packhorse.model.spec import grid
from packhorse.model.spec.states import JobState, TaskState, TaskType
from packhorse.model.text import plural

if TYPE_CHECKING:
    from packhorse.model.api.summaries import Cause

_MOST_TASKS = 10


def explain(client: Client, job: JobInfo) -> list[str]:
    title = f"Job {job.id} is {job.state}."
    if job.state is JobState.CONFIGURING:
        return [f"{title} It has not been submitted; `job submit /id:{job.id}` does that."]
    if job.state is JobState.FINISHED and not job.error_message:
        lines = [f"{title} It ran for {elapsed(job.start_time or job.end_time, job.end_time)}: {tally(job.counts)}."]
    elif job.pending_reason or job.error_message:
        lines = [f"{title} {printable(job.pending_reason or job.error_message)}"]
    else:
        lines = [f"{title} Its tasks: {tally(job.counts) or 'none'}."]
    if job.state in (JobState.CANCELING, JobState.FINISHING):
        lines.append(f"It is waiting for its processes to end on {', '.join(job.allocation)}.")
    lines += _failures(client, job)
    if job.state in (JobState.FAILED, JobState.CANCELED) and job.start_time:
        lines.append(f"`packhorse retry {job.id}` runs again only what did not finish.")
    return lines


def _failures(client: Client, job: JobInfo) -> list[str]:
    lines: list[str] = []
    room, unlisted = _MOST_TASKS, False
    for cause in _causes(client, job.id):
        by_task = [(task_id, [run[1] for run in runs]) for task_id, runs in groupby(sorted(cause.runs), itemgetter(0))]
        shown = by_task[:room] if cause.message else []  # Rare causes share the empty message.
        room -= len(shown)
        for task_id, numbers in shown:
            lines += _task_lines(client, client.task(job.id, task_id), numbers, cause)
        if more := cause.count - sum(len(numbers) for _, numbers in shown):
            unlisted = True
            if shown:
                lines.append(f"    {more:,} more failed in the same way.")
    if unlisted:
        lines.append(f"  `packhorse show {job.id} --failed` lists them all.")
    return lines


def _causes(client: Client, job_id: int) -> list["Cause"]:
    from packhorse.model.api.summaries import Failures  # Most runs have nothing to explain, and need not load it.

    found = Failures([], complete=False)
    with suppress(NotAllowed):  # The messages of a job's runs are not for other users.
        while not found.complete:
            found = client.transport.call("GET", f"/jobs/{job_id}/failures", Failures)
    return found.causes


def _task_lines(client: Client, task: TaskInfo, numbers: list[int], cause: "Cause") -> list[str]:
    runs = []
    with suppress(NotFound):
        runs = [client.subtask(task.job_id, task.id, number) for number in numbers]
    if not (runs := [run for run in runs if run.state is TaskState.FAILED]):  # They have been requeued meanwhile.
        return []
    messages = {run.error_message for run in runs}  # These name the node, and the cause's does not.
    message = messages.pop() if len(messages) == 1 else cause.message
    lines = [f"  {printable(_subject(task, runs))}: {printable(message)}"]
    if said := _last_words(runs[0]):
        lines.append(f"    Last output{' of one' if len(runs) > 1 else ''}: {said}")
    return lines


def _subject(task: TaskInfo, runs: list[Result]) -> str:
    name = f"Task {task.job_id}.{task.id}" + (f" ({task.spec.name})" if task.spec.name else "")
    if task.spec.type is TaskType.BASIC:
        return name
    if task.spec.type is not TaskType.SWEEP:
        return f"{name}, {plural(len(runs), f'{task.spec.type} run')}"
    if task.spec.grid:
        return f"{name}, {', '.join(grid.describe(run.parameters) for run in runs)}"
    if inputs := sorted(shlex.quote(run.input) for run in runs if run.input is not None):
        return f"{name}, {'inputs' if len(runs) > 1 else 'input'} {', '.join(inputs)}"
    indices = RangeSet()
    for run in runs:
        indices.add(run.index)
    return f"{name}, {'indices' if len(runs) > 1 else 'index'} {indices}"


def _last_words(run: Result) -> str:
    lines = (run.error_output or run.output).strip().split(b"\n")
    # Open MPI and others end a message with a rule.
    last = next((line for line in reversed(lines) if line.strip(b"-=*_ \t\r")), b"")
    line = last[-200:].decode(errors="replace").rstrip()
    return "" if line in run.error_message else printable(line)

"""Says in plain words why a job waits, or why it ended as it did."""

import shlex

from msgspec import Struct

from packhorse.cli.display import elapsed, printable, tally
from packhorse.client.calls import Client
from packhorse.model import api
from packhorse.model.api import JobInfo, Result, TaskInfo
from packhorse.model.ranges import RangeSet
from packhorse.model.states import JobState, TaskState, TaskType
from packhorse.model.text import plural

_MOST_CAUSES = 10
_MOST_LISTED = 30


class _Cause(Struct):
    """The runs of one task that failed with one message."""

    example: Result
    indices: RangeSet
    inputs: list[str] = []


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
    causes: dict[tuple[int, str], _Cause] = {}
    unlisted = False
    for result in client.results(job.id, api.ResultFilter(state=[TaskState.FAILED])):
        key = result.task_id, result.error_message
        if key not in causes and len(causes) == _MOST_CAUSES:
            unlisted = True
            continue
        cause = causes.setdefault(key, _Cause(result, RangeSet()))
        cause.indices.add(result.index)
        if result.input is not None and len(cause.inputs) < _MOST_LISTED:
            cause.inputs.append(result.input)
    lines = []
    for (task_id, message), cause in causes.items():
        subject, complete = _subject(client.task(job.id, task_id), cause)
        lines.append(f"  {printable(subject)}: {printable(message)}")
        if said := _last_words(cause.example):
            lines.append(f"    Last output{' of one' * (len(cause.indices) > 1)}: {said}")
        unlisted = unlisted or not complete
    return lines + [f"  `packhorse show {job.id} --failed` lists them all."] * unlisted


def _subject(task: TaskInfo, cause: _Cause) -> tuple[str, bool]:
    """Names the runs, and says whether that names them all."""
    name = f"Task {task.job_id}.{task.id}" + (f" ({task.spec.name})" if task.spec.name else "")
    count, spans = len(cause.indices), cause.indices.spans()
    if task.spec.type is TaskType.BASIC:
        return name, True
    if task.spec.type is not TaskType.SWEEP:
        return f"{name}, {plural(count, f'{task.spec.type} run')}", True
    if cause.inputs:
        noun, listed, complete = (
            "input" + "s" * (count > 1),
            sorted(map(shlex.quote, cause.inputs)),
            count <= _MOST_LISTED,
        )
    else:
        noun, complete = "indices" if count > 1 else "index", len(spans) <= _MOST_LISTED
        listed = str(cause.indices).split(", ")[:_MOST_LISTED]
    return f"{name}, {noun} {', '.join(listed)}" + ("" if complete else f", ... ({count:,} in all)"), complete


def _last_words(run: Result) -> str:
    lines = (run.error_output or run.output).strip().split(b"\n")
    # Open MPI and others end a message with a rule.
    last = next((line for line in reversed(lines) if line.strip(b"-=*_ \t\r")), b"")
    line = last[-200:].decode(errors="replace").rstrip()
    return "" if line in run.error_message else printable(line)

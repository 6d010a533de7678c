"""What the commands print. Scripts parse this, so the keys, their order and the padding are fixed."""

import re
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from enum import StrEnum

from packhorse.model.api import Counts, JobInfo, Result, TaskInfo
from packhorse.model.spec import grammar
from packhorse.model.spec.properties import properties
from packhorse.model.spec.specs import JobSpec, TaskSpec, show_command
from packhorse.model.spec.states import NodeState, TaskType, Unit
from packhorse.model.spec.syntaxes import syntax_of
from packhorse.model.spec.values import Resources

Fields = dict[str, object]

_KEY_WIDTH = 33
_TERMINAL_CODES = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x9f]")
JOB_COLUMNS = ("Id", "Owner", "Name", "State", "Priority", "Resource Request")
TASK_COLUMNS = ("Task Id", "State", "Task Name", "Exit Code", "Command Line")
JOB_STATUS: dict[str, Callable[[JobInfo], object]] = {
    "ExpandedPriority": lambda job: job.spec.priority,
    "Progress": lambda job: job.progress,
    "CreateTime": lambda job: job.create_time,
    "SubmitTime": lambda job: job.submit_time,
    "StartTime": lambda job: job.start_time,
    "EndTime": lambda job: job.end_time,
    "AllocatedNodes": lambda job: ",".join(job.used_nodes),
    "RequeueCount": lambda job: job.requeue_count,
    "PendingReason": lambda job: job.pending_reason,
    "ErrorMessage": lambda job: job.error_message,
}
"""What the commands, the cmdlets and the REST API all tell of a job, under the same names."""
NODE_HEALTH = dict.fromkeys(NodeState, "OK")
NODE_HEALTH |= {NodeState.DRAINING: "Transitional", NodeState.DRAINED: "Warning", NodeState.UNREACHABLE: "Error"}


class Format(StrEnum):
    LIST = "list"
    TABLE = "table"


def print_fields(fields: Fields) -> None:
    indent = "\n" + " " * (_KEY_WIDTH + 2)
    print("\n".join(f"{key:<{_KEY_WIDTH}}: {indent.join(_text(value).splitlines())}" for key, value in fields.items()))


def print_table(columns: Sequence[str], blocks: Iterable[Fields]) -> None:
    rows = [[" ".join(_text(fields[column]).splitlines()) for column in columns] for fields in blocks]
    widths = [max(map(len, cells)) for cells in zip(columns, *rows, strict=True)]
    for row in (columns, ["-" * width for width in widths], *rows):
        print(" ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_listing(columns: Sequence[str], blocks: Iterable[Fields], chosen: Format | None) -> None:
    """A table, unless a list was chosen."""
    if chosen is not Format.LIST:
        print_table(columns, blocks)
        return
    for position, fields in enumerate(blocks):
        if position:
            print()
        print_fields(fields)


def job_fields(job: JobInfo) -> Fields:
    spec, now = job.spec, datetime.now(UTC)
    return {
        "Id": job.id,
        "State": job.state,
        "Name": spec.name,
        "Project Name": spec.project,
        "Owner": job.owner,
        "Template": spec.template,
        "Priority": grammar.PRIORITY.show(spec.priority),
        "Resource Request": grammar.show_resources(spec.resources or Resources()),
        "Type": spec.type,
        "Node Groups": ",".join(spec.node_groups),
        "Requested Nodes": ",".join(spec.requested_nodes),
        "Allocated Nodes": ",".join(job.used_nodes),
        "Current Allocation": Unit.CORE.amount(sum(job.allocation.values())),
        "Submit Time": job.submit_time,
        "Start Time": job.start_time,
        "End Time": job.end_time,
        "Elapsed Time": _span(job.start_time, job.end_time or now),
        "Wait Time": _span(job.submit_time, job.start_time or job.end_time or now),
        "Run As": job.run_as,
        "Pending Reason": job.pending_reason,
        "Error Message": job.error_message,
        "Progress": f"{job.progress}%",
        "Progress Message": spec.progress_message,
        "Task Count": job.counts.total,
        **_count_fields(job.counts, "    {} tasks"),
    }


def detailed_job_fields(job: JobInfo) -> Fields:
    return {
        "Id": job.id,
        "State": job.state,
        "Owner": job.owner,
        "UserName": job.run_as,
        **_property_fields(job.spec),
        **_resource_fields(job.spec.resources or Resources()),
        "AutoCalculateMin": not (job.spec.resources and job.spec.resources.min),
        "AutoCalculateMax": not (job.spec.resources and job.spec.resources.max),
        **{name: read(job) for name, read in JOB_STATUS.items()},
    }


def task_fields(task: TaskInfo, subtask: Result | None = None) -> Fields:
    """A task, or one of its sub-tasks."""
    spec, run = task.spec, subtask or task.result
    fields: Fields = {
        "Task Id": f"{task.job_id}.{task.id}" + (f".{subtask.subtask_id}" if subtask else ""),
        "State": run.state if run else task.state,
        "Task Name": filled(spec, "name", subtask),
        "Command Line": filled(spec, "command", subtask),
        "Resource Request": grammar.show_resources(size_of(spec)),
        "Allocated Nodes": run and ",".join(run.nodes),
        "Exit Code": run and run.exit_code,
        "Error Message": run.error_message if run else task.error_message,
        "Output": run and output_of(run),
        "Start Time": run.start_time if run else task.start_time,
        "End Time": end_of(run) if run else task.end_time,
        "Elapsed Time": _duration(run.seconds) if run else _span(task.start_time, task.end_time or datetime.now(UTC)),
        "Total Kernel Time": _duration(run.kernel_seconds if run else 0, precise=True),
        "Total User Time": _duration(run.user_seconds if run else 0, precise=True),
        "Working Set": f"{run.peak_memory_kb} KB" if run and run.peak_memory_kb else "",
    }
    if spec.type is not TaskType.BASIC and not subtask:
        fields |= {"Type": spec.type, "Sub-task Count": task.counts.total, **_count_fields(task.counts, "    {}")}
    return fields


def detailed_task_fields(task: TaskInfo, subtask: Result | None) -> Fields:
    plain = {key.replace(" ", ""): value for key, value in task_fields(task, subtask).items() if key[0] != " "}
    run, extra = subtask or task.result, _property_fields(task.spec) | _resource_fields(size_of(task.spec))
    extra |= {"IsRerunnable": task.spec.is_rerunnable, "RequeueCount": task.requeue_count}
    if run:
        extra |= {"InstanceId": run.subtask_id, "InstanceValue": run.index, "AutoRequeueCount": run.retries}
    return plain | {key: value for key, value in extra.items() if key not in plain}


def _property_fields(spec: JobSpec | TaskSpec) -> Fields:
    return {known.name: known.show(spec) for field, known in properties(type(spec)).items() if field != "resources"}


def _resource_fields(asked: Resources) -> Fields:
    return {"UnitType": asked.unit, f"Min{asked.unit}s": asked.min or "Auto", f"Max{asked.unit}s": asked.max or "Auto"}


def _count_fields(counts: Counts, key: str) -> Fields:
    return {key.format(state.capitalize()): getattr(counts, state) for state in Counts.__struct_fields__}


def filled(spec: TaskSpec, field: str, subtask: Result | None) -> str:
    """The text of a task's field, as that sub-task sees it."""
    if field == "command":
        return show_command(syntax_of(spec).command(subtask.subtask_id, subtask.point, {}) if subtask else spec.command)
    text: str = getattr(spec, field)
    return syntax_of(spec).fill(text, subtask.subtask_id, subtask.point) if subtask else text


def size_of(spec: TaskSpec) -> Resources:
    return Resources(*spec.unit_range, (spec.resources or Resources()).unit)


def output_of(run: Result) -> str:
    return (run.output + run.error_output).decode(errors="replace").replace("\0", "")


def end_of(run: Result) -> datetime | None:
    return run.start_time + timedelta(seconds=run.seconds) if run.start_time and run.state.ended else None


def _span(start: datetime | None, end: datetime) -> str:
    return _duration(max(0, (end - start).total_seconds()) if start else 0)


def _duration(seconds: float, *, precise: bool = False) -> str:
    minutes, milliseconds = divmod(int(seconds * 1000), 60_000)
    text = f"{minutes // 1440:02}:{minutes // 60 % 24:02}:{minutes % 60:02}:{milliseconds // 1000:02}"
    return f"{text}:{milliseconds % 1000:03}" if precise else text


def _text(value: object) -> str:
    shown = "" if value is None else grammar.show_moment(value) if isinstance(value, datetime) else str(value)
    return _TERMINAL_CODES.sub(lambda found: f"\\x{ord(found[0]):02x}", shown)  # The text may be another user's.

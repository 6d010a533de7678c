"""The properties that replies show of jobs and tasks: those of the property tables, and those that tell of a state."""

import re
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import cache, partial

from msgspec import Struct

from packhorse.hpcpack import layouts
from packhorse.hpcpack.rest import values
from packhorse.hpcpack.xml.forms import Context, Form, forms, single
from packhorse.model.api import JobInfo, Result, TaskInfo
from packhorse.model.api.searches import BY_ID
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec import grammar
from packhorse.model.spec.properties import properties
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.model.spec.states import JobState, TaskState, Unit

JOB_DEFAULTS = ("Id", "Owner", "Name", "State", "Priority")
TASK_DEFAULTS = ("TaskId", "Name", "State", "CommandLine", "ExitCode", "ParentJobId", "JobTaskId", "InstanceId")

_NOT_TEXT = (
    "layout",
    "parent_conditions",
    "parent_arrays",
    "parent_delays",
    "plugin_options",
    "inheritance",
    "script",
    "inputs",
    "grid",
    "input_data",
)
_OLD_NAMES = re.compile("Runtime|Stdin|Stdout|Stderr|Depend|M..imumNumberOfProcessors")
_PARTS = {"Min": "min", "Max": "max", "UnitType": "unit", "Start": "start", "End": "end", "Increment": "step"}
_SORT_KEYS: dict[type[Struct], dict[str, str]] = {
    JobSpec: {
        "Id": BY_ID,
        "Owner": "owner",
        "UserName": "run_as",
        "CreateTime": "create_time",
        "SubmitTime": "submit_time",
    },
    # All tasks of a job have its id and its times.
    TaskSpec: dict.fromkeys(("TaskId", "JobTaskId", "ParentJobId", "CreateTime", "SubmitTime"), BY_ID)
    | {"InstanceId": "subtask_id", "ExitCode": "exit_code"},
}
_SORTABLE = ("State", "RequeueCount", "StartTime", "EndTime", "ChangeTime")
_WORKED_OUT = ("Progress", "AutoCalculateMin", "AutoCalculateMax", "IsParametric")
"""Names that belong to a field of the spec, but do not show what is stored in it."""


class JobView(Struct):
    job: JobInfo
    change_time: datetime | None
    spelled: Callable[[str], str]
    """An account's name as this client knows it."""


class TaskView(Struct):
    job: JobInfo
    task: TaskInfo
    subtask: Result | None = None

    @property
    def run(self) -> Result | None:
        return self.subtask or self.task.result

    @property
    def state(self) -> TaskState:
        return (self.subtask or self.task).state

    @property
    def start_time(self) -> datetime | None:
        return (self.subtask or self.task).start_time

    @property
    def end_time(self) -> datetime | None:
        return layouts.end_of(self.subtask) if self.subtask else self.task.end_time

    def filled(self, field: str) -> str:
        return layouts.filled(self.task.spec, field, self.subtask)


@cache
def rest_forms(spec: type[Struct]) -> dict[str, Form]:
    """Unlike a saved job, a request can set such things as Progress."""
    known = properties(spec)
    return {
        field: form if form.names else single(known[field].name, known[field].grammar)
        for field, form in forms(spec).items()
        if field not in _NOT_TEXT
    }


def unit_of(*specs: JobSpec | TaskSpec) -> Unit:
    return next((spec.resources.unit for spec in specs if spec.resources), Unit.CORE)


def job_values(view: JobView, names: Iterable[str]) -> dict[str, str]:
    return {name: values.show(_JOB[name](view)) for name in names}


def task_values(view: TaskView, names: Iterable[str]) -> dict[str, str]:
    return {name: values.show(_TASK[name](view)) for name in names}


def sort_key(spec: type[Struct], typed: str) -> str:
    """The native name of what to sort by. As in HPC Pack, a name that is missing or unknown means the id."""
    if not (name := (JOB_NAMES if spec is JobSpec else TASK_NAMES).get(typed.strip().lower())):
        return BY_ID
    if name in _SORTABLE:
        return re.sub("(?<=.)(?=[A-Z])", "_", name).lower()
    if name in _SORT_KEYS[spec]:
        return _SORT_KEYS[spec][name]
    if name in _WORKED_OUT or not (field := _fields_by_name(spec).get(name)):
        raise InvalidRequest(f"A list cannot be sorted by {name}, which is worked out for each reply and not stored.")
    parts = [part for start, part in _PARTS.items() if name.startswith(start)]
    return ".".join([field, *parts])


@cache
def _fields_by_name(spec: type[Struct]) -> dict[str, str]:
    listed = rest_forms(spec).items()
    return {name: field for field, form in listed for name in form.names if not _OLD_NAMES.fullmatch(name)}


def _from_spec(spec: JobSpec | TaskSpec, name: str, unit: Unit) -> object:
    field = _fields_by_name(type(spec))[name]
    value = getattr(spec, field)
    if isinstance(value, bool | datetime):
        return value
    text = rest_forms(type(spec))[field].write(value, Context(unit)).get(name)
    return text == "true" if name.startswith("AutoCalculate") or name == "IsParametric" else text


def _of_job(name: str, view: JobView) -> object:
    return _from_spec(view.job.spec, name, unit_of(view.job.spec))


def _of_status(name: str, view: JobView) -> object:
    return layouts.JOB_STATUS[name](view.job)


def _of_task(name: str, view: TaskView) -> object:
    return _from_spec(view.task.spec, name, unit_of(view.task.spec, view.job.spec))


def _previous_state(state: JobState | TaskState, submitted: bool, started: bool) -> str:
    """The state that usually comes before, since the true one is not stored."""
    waiting = "Queued" if submitted else "Configuring"
    usual = {"Configuring": "Configuring", "Queued": "Validating", "Running": "Queued", "Dispatching": "Queued"}
    return usual.get(state, "Submitted" if state == "ExternalValidation" else "Running" if started else waiting)


def _task_change_time(view: TaskView) -> datetime:
    return view.end_time or view.start_time or view.task.end_time or view.job.submit_time or view.job.create_time


def _unknown(_view: object) -> None:
    return None


_JOB: dict[str, Callable[[JobView], object]] = {
    "Id": lambda view: view.job.id,
    "Owner": lambda view: view.spelled(view.job.owner),
    "UserName": lambda view: view.spelled(view.job.run_as),
    "State": lambda view: view.job.state,
    "PreviousState": lambda view: _previous_state(
        view.job.state, bool(view.job.submit_time), bool(view.job.start_time)
    ),
    **{name: partial(_of_job, name) for name in _fields_by_name(JobSpec)},
    "Priority": lambda view: re.split("[+-]", grammar.PRIORITY.show(view.job.spec.priority))[0],
    **{name: partial(_of_status, name) for name in layouts.JOB_STATUS},
    "ChangeTime": lambda view: view.change_time,
    "HasRuntime": lambda view: view.job.spec.runtime is not None,
    "IsBackfill": lambda view: view.job.backfilled,
    **dict.fromkeys(("CanGrow", "CanShrink"), lambda _view: True),
    **dict.fromkeys(("ClientSource", "ServiceName", "ChildJobIds"), _unknown),
    **dict.fromkeys(("EndpointReference", "PlannedCoreCount"), _unknown),
}
_TASK: dict[str, Callable[[TaskView], object]] = {
    "TaskId": lambda view: f"{view.job.id}.{view.task.id}" + (f".{view.subtask.subtask_id}" if view.subtask else ""),
    "ParentJobId": lambda view: view.job.id,
    "JobTaskId": lambda view: view.task.id,
    "InstanceId": lambda view: view.subtask.subtask_id if view.subtask else 0,
    "InstanceValue": lambda view: view.subtask and view.subtask.index,
    "State": lambda view: view.state,
    "PreviousState": lambda view: _previous_state(view.state, bool(view.job.submit_time), bool(view.start_time)),
    "UnitType": lambda view: unit_of(view.task.spec, view.job.spec),
    **{name: partial(_of_task, name) for name in _fields_by_name(TaskSpec)},
    **{
        properties(TaskSpec)[field].name: partial(TaskView.filled, field=field)
        for field in ("command", "name", "stdin", "stdout", "stderr")
    },
    "IsRerunnable": lambda view: view.task.spec.is_rerunnable,
    "FailJobOnFailure": lambda view: bool(view.task.spec.fail_job_on_failure),
    "HasRuntime": lambda view: view.task.spec.runtime is not None,
    "CreateTime": lambda view: view.job.create_time,
    "SubmitTime": lambda view: view.job.submit_time,
    "StartTime": lambda view: view.start_time,
    "EndTime": lambda view: view.end_time,
    "ChangeTime": _task_change_time,
    "ExitCode": lambda view: view.run and view.run.exit_code,
    "Output": lambda view: view.run and layouts.output_of(view.run),
    "ErrorMessage": lambda view: (view.run or view.task).error_message,
    "RequeueCount": lambda view: view.task.requeue_count,
    "AutoRequeueCount": lambda view: view.run.retries if view.run else 0,
    "AllocatedNodes": lambda view: view.run and ",".join(view.run.nodes),
    **dict.fromkeys(("IsServiceConcluded", "ExitIfPossible"), lambda _view: False),
    **dict.fromkeys(("RequestedNodeGroup", "UserBlob", "AllocatedCoreIds", "ExecutionFailureRetryCount"), _unknown),
}
JOB_NAMES, TASK_NAMES = values.spellings(_JOB), values.spellings(_TASK)

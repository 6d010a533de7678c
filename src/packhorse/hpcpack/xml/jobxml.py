"""Reads and writes HPC Pack's job XML. Nothing here does I/O, and every failure is an InvalidRequest.

Each value is written in the form that HPC Pack and its filters expect. Where reading that back would give another
value, the true one goes beside it in an `Exact...` attribute, which counts only while the plain form is unedited.
"""

import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from packhorse.hpcpack.xml import tree
from packhorse.hpcpack.xml.forms import Context, forms, kind_in, show_time, unit_in
from packhorse.hpcpack.xml.groups import with_group_dependencies
from packhorse.hpcpack.xml.notes import notes
from packhorse.hpcpack.xml.pairs import LISTINGS, Listing
from packhorse.hpcpack.xml.tree import Element
from packhorse.hpcpack.xml.values import EXACT, Attributes, checked, restored, shown
from packhorse.model.api import JobInfo
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.properties import properties
from packhorse.model.spec.specs import JobSpec, TaskSpec, show_command, unit_of
from packhorse.model.spec.states import Syntax, TaskType, Unit
from packhorse.model.spec.values import INT32_MAX, MAX_TASKS_PER_JOB
from packhorse.model.text import plural

NAMESPACE = "http://schemas.microsoft.com/HPCS2008R2/scheduler/"
VERSION = "3.000"

Spec = TypeVar("Spec", JobSpec, TaskSpec)

_BLANK: dict[type[Struct], Any] = {JobSpec: JobSpec(), TaskSpec: TaskSpec("", syntax=Syntax.HPC_PACK)}
# The attributes that HPC Pack knows. Any other that we write is our own, and its reader skips it.
_JOB_ORDER = """
    Version Id State SubmitTime CreateTime StartTime Name IsExclusive RunUntilCanceled UnitType RuntimeSeconds Owner
    UserName Project JobType JobTemplate Priority RequestedNodes NodeGroups SoftwareLicense OrderBy RequeueCount
    AutoRequeueCount PendingReason AutoCalculateMax AutoCalculateMin MinMemory MaxMemory MinCoresPerNode MaxCoresPerNode
    FailOnTaskFailure Progress ProgressMessage MinCores MaxCores MinSockets MaxSockets MinNodes MaxNodes MinGpus MaxGpus
    NotifyOnStart NotifyOnCompletion EmailAddress HoldUntil NodeGroupOp SingleNode JobValidExitCodes ParentJobIds
    EstimatedProcessMemory TaskExecutionFailureRetryLimit ExcludedNodes Pool FailDependentTasks Preemptable
"""
_TASK_ORDER = """
    Version ParentJobId UnitType NiceId CommandLine WorkDirectory StdInFilePath StdOutFilePath StdErrFilePath
    RuntimeSeconds IsExclusive IsRerunnable RequiredNodes DependsOn StartValue EndValue IncrementValue GroupId Name
    MinCores MaxCores MinSockets MaxSockets MinNodes MaxNodes MinGpus MaxGpus Type FailJobOnFailure
    FailJobOnFailureCount TaskValidExitCodes IsParametric
"""
_ORDER: dict[type[Struct], list[str]] = {JobSpec: _JOB_ORDER.split(), TaskSpec: _TASK_ORDER.split()}
# Filters count on finding these, so they are written even at their defaults.
_ALWAYS_WRITTEN: dict[type[Struct], set[str]] = {
    JobSpec: {"project", "template", "priority", "resources", "type", "exclusive", "run_until_canceled", "order_by"}
    | {"fail_on_task_failure", "progress_message", "notify_on_start", "notify_on_completion", "single_node"}
    | {"parent_jobs", "process_memory", "retries"},
    TaskSpec: {"command", "type", "sweep", "resources"},
}


class JobFile(Struct, frozen=True):
    """Each value is within its limits. The rules of `model.spec.checks` have not been applied."""

    spec: JobSpec
    tasks: list[TaskSpec]
    stated: frozenset[str]
    """The fields of `spec` that the file gives, even if at their defaults."""
    notes: list[str]


class TaskFile(Struct, frozen=True):
    spec: TaskSpec
    notes: list[str]


def read_job(document: bytes | str | Element) -> JobFile:
    root = document if isinstance(document, Element) else tree.parse(document)
    job = Attributes(_first("Job", root))
    context, elements = Context(unit_in(job)), _task_elements(job.element)
    stated, tasks = _read(JobSpec, job, context), [_read_task(element, context.unit) for element in elements]
    spec = JobSpec(**stated)
    every_note = [*notes(JobSpec, job, context), *(note for task in tasks for note in task.notes)]
    every_note += _passed_over("Job", root)
    specs = with_group_dependencies(job.element, elements, [task.spec for task in tasks])
    return JobFile(spec, specs, frozenset(stated), list(dict.fromkeys(every_note)))


def current(file: JobFile) -> JobFile:
    """The file without what time has overtaken."""
    if file.spec.hold_until and file.spec.hold_until < datetime.now(UTC):  # Saved jobs are submitted as they are.
        return replace(
            file,
            spec=replace(file.spec, hold_until=None),
            stated=file.stated - {"hold_until"},
            notes=[*file.notes, "HoldUntil has no effect, as that time has passed."],
        )
    return file


def read_task(document: bytes | str, unit: Unit | None = None) -> TaskFile:
    """The first task in the document. `unit` is that of the job which it joins, if that job has one."""
    root = tree.parse(document)
    element = _first("Task", root)
    task = _read_task(element, unit or unit_in(Attributes(element)))
    return TaskFile(task.spec, task.notes + _passed_over("Task", root))


def write_job(job: JobInfo, tasks: Sequence[TaskSpec]) -> bytes:
    """`tasks` are in the order of their ids, with their inputs."""
    unit = unit_of(job.spec, tasks)
    times = {"SubmitTime": job.submit_time, "CreateTime": job.create_time, "StartTime": job.start_time}
    status: dict[str, object] = {"Id": job.id, "State": job.state, "Owner": job.owner, "UserName": job.run_as}
    status |= {"RequeueCount": job.requeue_count, "Progress": job.progress}
    status |= {name: show_time(moment) for name, moment in times.items() if moment}
    root = _element("Job", job.spec, Context(unit, calculated=_calculated(tasks)), status)
    place = {"ParentJobId": job.id, "GroupId": job.id}
    listed = [
        _element("Task", task, Context(unit, task.type), {**place, "NiceId": number})
        for number, task in enumerate(tasks, start=1)
    ]
    root.children += [Element("Dependencies"), Element("Tasks", children=listed)]
    return _document(root)


def write_task(task: TaskSpec, unit: Unit = Unit.CORE) -> bytes:
    """`unit` is that of the task's job."""
    return _document(_element("Task", task, Context(unit, task.type), {}))


def edited(
    spec: JobSpec, tasks: Sequence[TaskSpec], before: bytes | str, after: bytes | str
) -> tuple[JobSpec, list[TaskSpec]]:
    """The job with just the changes that a filter made to `before`, which `write_job` wrote of it."""
    if before == after:
        return spec, list(tasks)
    old, new = Attributes(_first("Job", tree.parse(before))), Attributes(_first("Job", tree.parse(after)))
    old_unit, new_unit = unit_in(old), unit_in(new)
    elements = _in_order_written(_task_elements(new.element), len(tasks))
    results = []
    for task, was, now in zip(tasks, map(Attributes, _task_elements(old.element)), elements, strict=True):
        found = Attributes(now)
        results.append(_edited(task, was, found, Context(old_unit, task.type), Context(new_unit, kind_in(found))))
    spec = _edited(spec, old, new, Context(old_unit), Context(new_unit))
    return spec, with_group_dependencies(new.element, elements, results)


def _first(name: str, root: Element) -> Element:
    found = next((element for element in root.walk() if element.name == name), None)
    if found is None:
        raise root.error(f"there is no {name} element. The document is a {root.name[:64]}.")
    return found


def _passed_over(name: str, root: Element) -> list[str]:
    count = 1 if root.name == name else sum(element.name == name for element in root.walk())
    return [f"Only the first of the file's {count:,} {name} elements was read."] if count > 1 else []


def _task_elements(job: Element) -> list[Element]:
    elements = [task for listing in job.named("Tasks") for task in listing.named("Task")]
    if len(elements) > MAX_TASKS_PER_JOB:
        raise elements[MAX_TASKS_PER_JOB].error(f"a job can have at most {MAX_TASKS_PER_JOB:,} tasks.")
    return elements


@cache
def _listings(spec: type[Struct]) -> dict[str, Listing]:
    return {field: listing for field, listing in LISTINGS.items() if field in properties(spec)}


def _read_task(element: Element, unit: Unit) -> TaskFile:
    found = Attributes(element)
    context = Context(unit, kind_in(found))
    return TaskFile(replace(_BLANK[TaskSpec], **_read(TaskSpec, found, context)), list(notes(TaskSpec, found, context)))


def _read(spec: type[Struct], found: Attributes, context: Context) -> dict[str, Any]:
    """The fields that the element states."""
    stated = {}
    for field in forms(spec):
        if name := found.latest(EXACT + properties(spec)[field].name):
            exact = _exact(spec, field, found.element, name)
            written = Attributes(Element("", _attributes(spec, field, exact, context)))
            if _meaning(spec, field, written, context) == _meaning(spec, field, found, context):
                stated[field] = exact
                continue
        if (value := _plain(spec, field, found, context)) is not None:
            stated[field] = value
    for field, listing in _listings(spec).items():
        if pairs := listing.read(found.element):
            stated[field] = checked(found.element, listing.containers[0], spec, field, pairs)
    return stated


def _plain(spec: type[Struct], field: str, found: Attributes, context: Context) -> Any:
    form = forms(spec)[field]
    value = form.read(found, context)
    if value is None:
        return None
    label = ", ".join(filter(None, map(found.latest, form.names)))
    return checked(found.element, label, spec, field, value)


def _exact(spec: type[Struct], field: str, element: Element, name: str) -> Any:
    try:
        return checked(element, name, spec, field, json.loads(element.attributes[name]))
    except (ValueError, RecursionError):
        raise element.error(f"{name} must be JSON.") from None


def _meaning(spec: type[Struct], field: str, found: Attributes, context: Context) -> Any:
    """The value that the plain attributes give the field, or their texts if they give none that is valid."""
    try:
        value = _plain(spec, field, found, context)
    except InvalidRequest:
        return {name: found.text(name) for name in forms(spec)[field].names}
    return getattr(_BLANK[spec], field) if value is None else value


def _attributes(spec: type[Struct], field: str, value: Any, context: Context) -> dict[str, str]:
    try:
        written = {name: shown(text) for name, text in forms(spec)[field].write(value, context).items()}
    except OverflowError:  # A time at the edge of the calendar.
        return {}
    if _is_ours(spec, field) and isinstance(value, Struct | dict):  # Only for those whose grammar can parse them.
        return written if _meaning(spec, field, Attributes(Element("", written)), context) == value else {}
    return written


@cache
def _is_ours(spec: type[Struct], field: str) -> bool:
    names = forms(spec)[field].names
    return bool(names) and not set(names) & set(_ORDER[spec])


def _element(name: str, values: JobSpec | TaskSpec, context: Context, status: dict[str, object]) -> Element:
    spec = type(values)
    attributes = {"Version": VERSION}
    for field in forms(spec):
        value = getattr(values, field)
        if field in _ALWAYS_WRITTEN[spec] or value != getattr(_BLANK[spec], field):
            attributes |= (written := _attributes(spec, field, value, context))
            if _meaning(spec, field, Attributes(Element("", written)), context) != value:
                attributes[EXACT + properties(spec)[field].name] = json.dumps(msgspec.to_builtins(value))
    attributes |= {key: shown(str(value)) for key, value in status.items()}
    children = [each for field, listing in _listings(spec).items() for each in listing.write(getattr(values, field))]
    return Element(name, {key: attributes[key] for key in _ORDER[spec] if key in attributes} | attributes, children)


def _document(root: Element) -> bytes:
    root.attributes["xmlns"] = NAMESPACE
    return tree.serialize(root)


def _calculated(tasks: Sequence[TaskSpec]) -> tuple[int, int]:
    """What the largest task needs, and what all could use at once."""
    work = [task for task in tasks if not task.type.per_node]
    runs = (task.sweep.count if task.type is TaskType.SWEEP and task.sweep else 1 for task in work)
    most = sum(task.unit_range[1] * count for task, count in zip(work, runs, strict=True))
    return max((task.unit_range[0] for task in work), default=1), min(most, INT32_MAX)


def _in_order_written(elements: list[Element], count: int) -> list[Element]:
    if len(elements) != count:
        raise InvalidRequest(f"The job had {plural(count, 'task')} and now has {len(elements):,}. That cannot change.")
    numbered = {Attributes(element).text("NiceId"): element for element in elements}
    numbers = [str(number) for number in range(1, count + 1)]
    return [numbered[number] for number in numbers] if numbered.keys() == set(numbers) else elements


def _edited(values: Spec, old: Attributes, new: Attributes, old_context: Context, new_context: Context) -> Spec:
    spec, changes = type(values), {}
    for field, form in forms(spec).items():
        # A filter that writes the document afresh drops the attributes that it has never heard of.
        is_dropped = _is_ours(spec, field) and new.latest(*form.names) is None
        is_untouched = _texts(old, form.names) == _texts(new, form.names)
        if is_dropped or (is_untouched and (old_context == new_context or field not in ("resources", "sweep"))):
            continue
        if _meaning(spec, field, old, old_context) != _meaning(spec, field, new, new_context):
            value, original = _plain(spec, field, new, new_context), getattr(values, field)
            if type(value) is str:  # And not a member of a StrEnum.
                value = restored(value, show_command(original) if field == "command" else str(original))
            changes[field] = getattr(_BLANK[spec], field) if value is None else value
        elif field == "resources" and old_context.unit is not new_context.unit:
            changes[field] = None
    for field, listing in _listings(spec).items():
        pairs = listing.edited(getattr(values, field), old.element, new.element)
        changes[field] = checked(new.element, listing.containers[0], spec, field, pairs)
    return replace(values, **changes)


def _texts(found: Attributes, names: Sequence[str]) -> list[str | None]:
    # Some libraries save a line break in an attribute unescaped, and it comes back as a space.
    return [text and re.sub("[\t\n]", " ", text) for text in map(found.text, names)]

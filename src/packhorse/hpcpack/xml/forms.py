"""Which attributes hold each property. By default it is one, named and spelled as the property table says."""

import math
import re
from collections.abc import Callable
from datetime import UTC, datetime
from enum import StrEnum
from functools import cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from packhorse.hpcpack.xml.values import Attributes
from packhorse.model.spec import grammar as g
from packhorse.model.spec.properties import Property, properties
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.model.spec.states import GroupOperator, TaskType, Unit
from packhorse.model.spec.values import INT32_MAX, Bounds, Resources, Sweep


class Context(Struct, frozen=True):
    """What else the meaning of an attribute depends on."""

    unit: Unit
    kind: TaskType = TaskType.BASIC
    calculated: tuple[int, int] = (1, 1)
    """What a job shows for a minimum and a maximum that come from its tasks."""


class Form(Struct, frozen=True):
    names: tuple[str, ...]
    """The attributes that `read` looks at."""
    read: Callable[[Attributes, Context], Any]
    """Gives None where they leave the property unset."""
    write: Callable[[Any, Context], dict[str, str]]


def _numbered(*members: StrEnum) -> g.Grammar:
    """HPC Pack takes a member's number for its name. `members` are in that order."""
    by_name, by_number = g.choice(type(members[0])), {str(number): each for number, each in enumerate(members)}
    return g.Grammar(by_name.form, lambda text: by_number.get(text.strip()) or by_name.parse(text))


def _parse_time(text: str) -> datetime | None:
    if re.search(r"(?<![\d.])0001\b", text):  # .NET's way to say "never".
        return None
    moment = g.parse_date(text.strip())
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def show_time(moment: datetime) -> str:
    return moment.astimezone(UTC).replace(microsecond=0, tzinfo=None).isoformat() + "Z"


_UNIT = _numbered(Unit.CORE, Unit.SOCKET, Unit.NODE, Unit.GPU)
_KIND = _numbered(TaskType.BASIC, TaskType.SWEEP, TaskType.NODE_PREP, TaskType.NODE_RELEASE, TaskType.SERVICE)
_OPERATOR = _numbered(GroupOperator.INTERSECT, GroupOperator.UNIFORM, GroupOperator.UNION)
_TIME = g.Grammar("YYYY-MM-DD HH:MM, in UTC", _parse_time, show_time)
_COUNT = g.Grammar(g.INTEGER.form, lambda text: g.parse_integer(text) or None)
_SECONDS = replace(_COUNT, show=lambda seconds: str(math.ceil(seconds)))
_PROCESSORS = {"Min": "MinimumNumberOfProcessors", "Max": "MaximumNumberOfProcessors"}


def size_names(*units: Unit, ends: tuple[str, ...] = ("Min", "Max")) -> tuple[str, ...]:
    older = [_PROCESSORS[end] for end in ends if Unit.CORE in units]
    return (*(f"{end}{unit}s" for unit in units for end in ends), *older)


def unit_in(found: Attributes) -> Unit:
    return Unit.CORE if found.latest(*_PROCESSORS.values()) else found.value(_UNIT, "UnitType") or Unit.CORE


def kind_in(found: Attributes) -> TaskType:
    stated: TaskType | None = found.value(_KIND, "Type")
    return stated or (TaskType.SWEEP if found.value(g.BOOLEAN, "IsParametric") else TaskType.BASIC)


def _show(grammar: g.Grammar, value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else grammar.show(value)


def single(name: str, grammar: g.Grammar, *older_names: str) -> Form:
    def read(found: Attributes, _context: Context) -> Any:
        is_empty = not found.text(name, *older_names) and grammar not in (g.BOOLEAN, g.INTEGER, _COUNT)
        return None if is_empty else found.value(grammar, name, *older_names)

    return Form((name, *older_names), read, lambda value, _: {} if value is None else {name: _show(grammar, value)})


def _only_written(form: Form) -> Form:
    """HPC Pack's reader passes over these, so a saved job does not bring them along."""
    return Form((), lambda _found, _context: None, form.write)


def _only_for_work(form: Form) -> Form:
    """Saved jobs have these on every task, even on the kinds that may not set them."""
    return replace(form, read=lambda found, context: None if context.kind.per_resource else form.read(found, context))


def _bounds(noun: str) -> Form:
    names = (f"Min{noun}", f"Max{noun}")

    def read(found: Attributes, _context: Context) -> Bounds | None:
        least, most = (found.value(_COUNT, name) for name in names)
        return Bounds(least or 1, most or INT32_MAX) if least or most else None

    return Form(names, read, lambda ends, _: {names[0]: str(ends.min), names[1]: str(ends.max)} if ends else {})


def _read_runtime(found: Attributes, _context: Context) -> Any:
    name = found.latest("RuntimeSeconds", "Runtime") or ""
    return found.value(g.RUN_TIME if name.lower() == "runtime" else _SECONDS, name)


def _sizes(unit: Unit, least: int, most: int) -> dict[str, str]:
    return {"UnitType": unit, f"Min{unit}s": str(least), f"Max{unit}s": str(most)}


def _read_job_resources(found: Attributes, context: Context) -> Resources | None:
    def read_end(end: str, unstated: int) -> int | None:
        switch = found.latest(f"AutoCalculate{end}", _PROCESSORS[end])
        if switch is None:
            calculated = found.latest(*size_names(*Unit, ends=(end,))) is None
        else:
            calculated = switch.lower().startswith("auto") and found.value(g.BOOLEAN, switch)
        # Under auto-calculation the number is left over from an earlier run.
        return None if calculated else found.value(_COUNT, *size_names(context.unit, ends=(end,))) or unstated

    least = read_end("Min", 1)
    asked = Resources(least, read_end("Max", least or 1), context.unit)
    return None if asked == Resources() else asked


def _write_job_resources(asked: Resources | None, context: Context) -> dict[str, str]:
    asked, (least, most) = asked or Resources(unit=context.unit), context.calculated
    least = asked.min or least
    switches = {"AutoCalculateMin": asked.min is None, "AutoCalculateMax": asked.max is None}
    sizes = _sizes(asked.unit, least, asked.max or max(least, most))
    return sizes | {name: _show(g.BOOLEAN, value) for name, value in switches.items()}


def _read_task_resources(found: Attributes, context: Context) -> Resources | None:
    least, most = (found.value(_COUNT, *size_names(context.unit, ends=(end,))) for end in ("Min", "Max"))
    asked = Resources(least or 1, most or least or 1, context.unit)
    return None if asked == Resources(1, 1, context.unit) else asked


def _write_task_resources(asked: Resources | None, context: Context) -> dict[str, str]:
    asked = asked or Resources(unit=context.unit)
    return _sizes(asked.unit, asked.min or asked.max or 1, asked.max or asked.min or 1)


SWEEP_NAMES = ("StartValue", "EndValue", "IncrementValue")


def _read_sweep(found: Attributes, context: Context) -> Sweep | None:
    if context.kind is not TaskType.SWEEP:
        return None
    start, end, step = (found.value(g.INTEGER, name) for name in SWEEP_NAMES)
    if end is None:
        raise found.element.error("a ParametricSweep task needs an EndValue.")
    return Sweep(1 if start is None else start, end, 1 if step is None else step)


def _write_sweep(sweep: Sweep | None, _context: Context) -> dict[str, str]:
    sweep = sweep or Sweep(0, 0)
    return dict(zip(SWEEP_NAMES, map(str, (sweep.start, sweep.end, sweep.step)), strict=True))


def _write_kind(kind: TaskType, _context: Context) -> dict[str, str]:
    return {"Type": kind, "IsParametric": "true"} if kind is TaskType.SWEEP else {"Type": kind}


_RUNTIME = Form(("RuntimeSeconds", "Runtime"), _read_runtime, single("RuntimeSeconds", _SECONDS).write)
_JOB_SIZE_NAMES = ("UnitType", "AutoCalculateMin", "AutoCalculateMax", *size_names(*Unit))
_SPECIAL: dict[type[Struct], dict[str, Form]] = {
    JobSpec: {
        "priority": single("Priority", g.PRIORITY, "ExpandedPriority"),
        "resources": Form(_JOB_SIZE_NAMES, _read_job_resources, _write_job_resources),
        "runtime": _RUNTIME,
        "node_group_op": single("NodeGroupOp", _OPERATOR),
        "cores_per_node": _bounds("CoresPerNode"),
        "memory_per_node": _bounds("Memory"),
        "hold_until": single("HoldUntil", _TIME),
        "target_resources": _only_written(single("TargetResourceCount", g.INTEGER)),
        "progress": _only_written(single("Progress", g.INTEGER)),
        "progress_message": _only_written(single("ProgressMessage", g.TEXT)),
        "type": _only_written(single("JobType", g.TEXT)),
        "preemptable": _only_written(single("Preemptable", g.BOOLEAN)),
        "pool": _only_written(single("Pool", g.TEXT)),
    },
    TaskSpec: {
        "type": Form(("Type", "IsParametric"), lambda _found, context: context.kind, _write_kind),
        "sweep": Form(SWEEP_NAMES, _read_sweep, _write_sweep),
        "resources": _only_for_work(Form(size_names(*Unit), _read_task_resources, _write_task_resources)),
        "exclusive": _only_for_work(single("IsExclusive", g.BOOLEAN)),
        "rerunnable": _only_for_work(single("IsRerunnable", g.BOOLEAN)),
        "depends_on": single("DependsOn", g.NAMES, "Depend"),
        "stdin": single("StdInFilePath", g.PATH, "Stdin"),
        "stdout": single("StdOutFilePath", g.PATH, "Stdout"),
        "stderr": single("StdErrFilePath", g.PATH, "Stderr"),
        "runtime": _RUNTIME,
        "fail_job_on_failure_count": single("FailJobOnFailureCount", _COUNT),
    },
}
IN_ELEMENTS = ("env", "custom_properties")


@cache
def forms(spec: type[Struct]) -> dict[str, Form]:
    """By field, for every property that is written in attributes."""

    def form(known: Property) -> Form:
        return _SPECIAL[spec].get(known.field) or single(known.name, known.grammar)

    return {field: form(known) for field, known in properties(spec).items() if field not in IN_ELEMENTS}

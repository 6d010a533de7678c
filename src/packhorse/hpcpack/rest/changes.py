"""Turns the properties in a request into fields of a job or a task. They mean what they do in job XML."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from msgspec import Struct

from packhorse.hpcpack.rest import values, views
from packhorse.hpcpack.rest.bodies import Pairs
from packhorse.hpcpack.specs import NO_TASK
from packhorse.hpcpack.xml.forms import Context, kind_in, size_names, unit_in
from packhorse.hpcpack.xml.tree import Element
from packhorse.hpcpack.xml.values import Attributes, checked
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec import grammar
from packhorse.model.spec.properties import parse_value, properties
from packhorse.model.spec.specs import HPC_PACK_JOB, JobSpec, TaskSpec
from packhorse.model.spec.states import Unit

# Clients send these as a matter of course. The token has proved who calls, so a password has nothing to add.
_PASSED_OVER: dict[type[Struct], tuple[str, ...]] = {
    JobSpec: ("Password", "ClientSource", "ServiceName", "CanGrow", "CanShrink", "HasRuntime"),
    TaskSpec: ("UserBlob", "RequestedNodeGroup", "HasRuntime"),
}
_BESIDE_THE_SPEC: dict[type[Struct], tuple[str, ...]] = {JobSpec: ("UserName", "ChildJobIds"), TaskSpec: ("UnitType",)}
_IN_PARTS = ("resources", "sweep", "cores_per_node", "memory_per_node")


class JobChanges(Struct):
    fields: dict[str, Any]
    run_as: str
    children: tuple[int, ...]


class _Request(Element):
    def error(self, problem: str) -> InvalidRequest:
        """A list of properties has no line to name."""
        return InvalidRequest(problem[0].upper() + problem[1:])


def of_job(pairs: Pairs, current: JobSpec) -> JobChanges:
    given = _given(JobSpec, pairs)
    if given.get("Priority", "").strip() in tuple("01234"):  # Here a small number is a level.
        given["Priority"] = str(1000 * int(given["Priority"]))
    if given.get("HoldUntil"):
        given["HoldUntil"] = parse_value("HoldUntil", values.TIME, given["HoldUntil"]).isoformat()
    unit = unit_in(_attributes({"UnitType": views.unit_of(current)} | given))
    _refuse_other_units(given, unit, is_settled="UnitType" in given)
    children = parse_value("ChildJobIds", grammar.IDS, given.get("ChildJobIds", "").replace(";", ","))
    return JobChanges(_fields(current, given, Context(unit)), given.get("UserName", "").strip(), children)


def of_task(pairs: Pairs, current: TaskSpec, job: JobSpec) -> dict[str, Any]:
    """A task counts in its job's unit, if the job has one."""
    given = _given(TaskSpec, pairs)
    found = _attributes({"UnitType": views.unit_of(current)} | given)
    retyped = "Type" in given or "IsParametric" in given
    context = Context(
        job.resources.unit if job.resources else unit_in(found), kind_in(found) if retyped else current.type
    )
    # A task that states no size has one of whatever its job counts in, so to drop a 1 loses nothing.
    _refuse_other_units(given, context.unit, is_settled=bool(job.resources) or "UnitType" in given, default="1")
    reread = {"sweep": retyped, "resources": "UnitType" in given}
    return _fields(current, given, context, [field for field, is_due in reread.items() if is_due])


@cache
def _settable(spec: type[Struct]) -> dict[str, str]:
    names = [name for form in views.rest_forms(spec).values() for name in form.names]
    return values.spellings([*names, *_BESIDE_THE_SPEC[spec], *_PASSED_OVER[spec]])


def _given(spec: type[Struct], pairs: Pairs) -> dict[str, str]:
    """In the order of the request, since the later of two spellings wins."""
    noun, readable = ("job", views.JOB_NAMES) if spec is JobSpec else ("task", views.TASK_NAMES)
    given: dict[str, str] = {}
    for typed, text in pairs:
        if typed.lower() in readable and typed.lower() not in _settable(spec):
            raise InvalidRequest(f"The {noun} property {readable[typed.lower()]} can only be read.")
        name = values.canonical(typed, _settable(spec), f"{noun} property")
        given.pop(name, None)
        given[name] = text
    return given


def _refuse_other_units(given: dict[str, str], unit: Unit, is_settled: bool, default: str = "") -> None:
    """Only the sizes in `unit` are kept.

    A copy of a saved job has sizes in every unit. So where the unit `is_settled`, the others pass if they are 1, or
    stand beside a size that is kept.
    """
    if is_settled and any(given.get(name) for name in size_names(unit)):
        return
    spare = ("", "0", "1" if is_settled else default)
    for other in Unit:
        for name in size_names(other):
            if other is not unit and given.get(name, "").strip() not in spare:
                raise InvalidRequest(
                    f"{name} would have no effect, because UnitType is {unit}. "
                    f"Set the job's UnitType to {other} no later than the size."
                )


def _attributes(texts: dict[str, str]) -> Attributes:
    return Attributes(_Request("", {name: text for name, text in texts.items() if text}))


def _fields(
    current: JobSpec | TaskSpec, given: dict[str, str], context: Context, also: Iterable[str] = ()
) -> dict[str, Any]:
    spec, fields = type(current), {}
    blank = HPC_PACK_JOB if spec is JobSpec else NO_TASK
    for field, form in views.rest_forms(spec).items():
        texts = {name: text for name, text in given.items() if name in form.names}
        if not texts and field not in also:
            continue
        if properties(spec)[field].grammar in (grammar.NAMES, grammar.IDS):
            texts = {name: text.replace(";", ",") for name, text in texts.items()}
        kept = _parts(current, field, context) if field in _IN_PARTS else {}
        found = _attributes({name: text for name, text in kept.items() if name not in texts} | texts)
        value, label = form.read(found, context), ", ".join(texts) or properties(spec)[field].name
        fields[field] = getattr(blank, field) if value is None else checked(found.element, label, spec, field, value)
    return fields


def _parts(current: JobSpec | TaskSpec, field: str, context: Context) -> dict[str, str]:
    """What is set now of a field that takes several properties, as a request may give only one of them."""
    value = getattr(current, field)
    if value is None:
        return {}
    if field == "resources":  # An end that is calculated stays so until it is given a number.
        unit: Unit = value.unit
        return {f"Min{unit}s": values.show(value.min), f"Max{unit}s": values.show(value.max)}
    return views.rest_forms(type(current))[field].write(value, context)

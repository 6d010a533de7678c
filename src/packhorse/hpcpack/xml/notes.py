"""Says what a job or task file asks for that has no effect here."""

from collections.abc import Iterator
from functools import cache

from msgspec import Struct

from packhorse.hpcpack.xml.forms import Context, forms, size_names
from packhorse.hpcpack.xml.pairs import LISTINGS
from packhorse.hpcpack.xml.values import EXACT, Attributes
from packhorse.model.errors import suggestion
from packhorse.model.spec.properties import properties
from packhorse.model.spec.specs import JobSpec
from packhorse.model.spec.states import TaskType, Unit

_HISTORY = """
    Version Id NiceId ParentJobId GroupId UnitType State Status PreviousState Owner UserName SubmittedBy CreateTime
    SubmitTime StartTime EndTime ChangeTime ErrorCode ErrorMessage ErrorParams RequestCancel RequeueCount
    AutoRequeueCount FailureReason PendingReason Progress ProgressMessage TargetResourceCount InstanceId InstanceValue
    ExitCode Output AllocatedNodes HasGrown HasShrunk IsBackfill ClientSource WaitTime NextTaskNiceID DefaultTaskGroupId
""".lower().split()
"""Records of an earlier run rather than requests, so nobody needs telling that they are passed over."""
_DEFAULTS = {"jobtype": "batch", "pool": "default", "preemptable": "true"}
_CHILDREN = ("Dependencies", "Tasks", *(name for listing in LISTINGS.values() for name in listing.containers))
_MOST_SUGGESTIONS = 20


def notes(spec: type[Struct], found: Attributes, context: Context) -> Iterator[str]:
    element, is_job = found.element, spec is JobSpec
    owner, known = "a job" if is_job else "a task", _known(spec)
    for position, name in enumerate(name for name in element.attributes if name.lower() not in known):
        if not _is_harmless(found, name):
            hint = suggestion(name, known.values()) if position < _MOST_SUGGESTIONS else ""
            yield f"{name} has no effect on {owner}.{hint}"
    if not found.latest(*size_names(context.unit)):
        for name in size_names(*Unit):
            if found.text(name) not in (None, "1"):
                yield f"{name} has no effect, as the job's UnitType is {context.unit}."
    if not is_job and context.kind is TaskType.BASIC and found.text("EndValue") not in (None, "0", "1"):
        yield "StartValue and EndValue have no effect on a task whose Type is Basic."
    for child in element.children:
        if child.name not in _CHILDREN:
            yield f"The element {child.name} has no effect in {owner}."


def _is_harmless(found: Attributes, name: str) -> bool:
    key, text = name.lower(), found.element.attributes[name].strip().lower()
    is_about_xml = key.startswith("xmlns") or ":" in key
    is_history = key in _HISTORY or key.startswith("computed")
    return is_about_xml or is_history or text in ("", _DEFAULTS.get(key)) or bool(found.latest(EXACT + name))


@cache
def _known(spec: type[Struct]) -> dict[str, str]:
    exact = [EXACT + properties(spec)[field].name for field in forms(spec)]
    return {name.lower(): name for name in [*(name for form in forms(spec).values() for name in form.names), *exact]}

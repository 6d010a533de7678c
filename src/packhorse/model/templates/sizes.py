"""How large a template lets a job be, in whichever unit the job counts and however its size comes about."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from packhorse.model.claims import GPU_PARTS, as_gpus, parts_of
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.model.spec.states import TaskType, Unit
from packhorse.model.spec.values import INT32_MAX, Resources
from packhorse.model.templates.rules import Rules
from packhorse.model.templates.template import Item

Measure = Callable[[Unit, Unit], int | None]
"""The most of the first unit that one of the second can hold. None if there is no node to tell by."""

_PARTS = {Unit.SOCKET: (Unit.CORE,), Unit.NODE: (Unit.CORE, Unit.SOCKET, Unit.GPU)}


class _Limit(Struct, frozen=True):
    units: int
    """In the job's own unit."""
    key: str
    allowed: str


def default_resources(rules: Rules, asked: Resources | None, tasks: Sequence[TaskSpec]) -> Resources | None:
    """`asked` is what the user stated. A default gives way to a task that needs more."""
    usual_unit = Unit(rules.default_of("UnitType") or Unit.CORE)
    unit = asked.unit if asked else next((task.resources.unit for task in tasks if task.resources), usual_unit)
    if "UnitType" in rules.items and rules.items["UnitType"].read_only:
        unit = usual_unit
    least, most = _largest_task(tasks)
    least_asked = _end(rules, "Min", unit, asked, least)
    found = Resources(least_asked, _end(rules, "Max", unit, asked, max(most, least_asked or 1)), unit)
    return asked if found == Resources() and not asked else found


def check_size(
    rules: Rules, spec: JobSpec, unit: Unit, tasks: Sequence[TaskSpec], measure: Measure, *, late: bool = False
) -> int | None:
    """Returns the most units that the job may hold, if there is a limit. `tasks` are those that may yet run.

    A `late` task joins a job that was found large enough without it.
    """
    asked, (least, most) = spec.resources or Resources(), _largest_task(tasks)
    rules.check_choice("UnitType", unit)
    if not spec.layout:
        rules.check_choice("AutoCalculateMin", str(asked.min is None))
        rules.check_choice("AutoCalculateMax", str(asked.max is None))
    passed = rules.items.get(f"Min{unit}s", Item()).min if late else None
    rules.check_number(f"Min{unit}s", max(asked.min or 1, least, passed or 0))
    if asked.max:
        rules.check_number(f"Max{unit}s", asked.max)
    _check_gpus(rules, spec, tasks)
    limit = min(_limits(rules, spec, unit, measure), key=lambda limit: limit.units, default=None)
    if limit is None:
        return None
    size = max(asked.min or 1, asked.max or 1)
    if max(size, most) > limit.units:
        found = f"a task of {unit.amount(most)}" if most > size else unit.amount(size)
        raise rules.violation(limit.key, limit.allowed, found)
    return limit.units


def _largest_task(tasks: Sequence[TaskSpec]) -> tuple[int, int]:
    ranges = [task.unit_range for task in tasks if not task.type.per_node] or [(1, 1)]
    return max(least for least, _ in ranges), max(most for _, most in ranges)


def _end(rules: Rules, end: str, unit: Unit, asked: Resources | None, needed: int) -> int | None:
    item, switch = rules.items.get(f"{end}{unit}s"), rules.items.get(f"AutoCalculate{end}")
    default = max(int(item.default), 1) if item else 1
    if item and item.read_only:
        return default
    if switch and switch.default:
        automatic = switch.default == "True"
    else:
        automatic = item is None or default == (1 if end == "Min" else INT32_MAX)
    own: int | None = getattr(asked, end.lower(), None)
    if asked and not (switch and switch.read_only):
        return own
    return None if automatic else own or max(default, needed)


def _most(rules: Rules, unit: Unit) -> int | None:
    item = rules.items.get(f"Max{unit}s")
    most = item and (max(int(item.default), 1) if item.read_only else item.max)
    return most if most and most < INT32_MAX else None


def _limits(rules: Rules, spec: JobSpec, unit: Unit, measure: Measure) -> list[_Limit]:
    limits = []
    for other in Unit:
        key, most = f"Max{other}s", _most(rules, other)
        if most is None:
            continue
        if other is unit:
            limits.append(_Limit(most, key, f"up to {most}"))
        elif other in _PARTS.get(unit, ()):
            size = measure(other, unit)
            if size is None:
                limits.append(_Limit(0, key, f"up to {most}, which cannot be put in {unit.noun}s without a node"))
            elif size:
                exchange = f"{unit.amount(most // size)} of {other.amount(size)}"
                limits.append(_Limit(most // size, key, f"up to {most}, which is {exchange}"))
        elif other is not Unit.GPU and _most(rules, unit) is None and (units := _sure_to_fit(spec, other, most)):
            limits.append(_Limit(units, key, f"up to {most}, which is sure to hold only {unit.amount(units)}"))
    return limits


def _sure_to_fit(spec: JobSpec, larger: Unit, count: int) -> int | None:
    """How many of the job's units stay within `count` of a larger one, however they are spread. None is any number."""
    if larger is Unit.NODE and spec.single_node:
        return None
    if larger is Unit.NODE and (layout := spec.layout):
        return count // (layout.most_nodes or layout.nodes or layout.tasks) * layout.most_cores or count
    return count


def _check_gpus(rules: Rules, spec: JobSpec, tasks: Sequence[TaskSpec]) -> None:
    """GPUs beside cores are not counted as a job grows, so all that its tasks could take at once must be allowed."""
    most = _most(rules, Unit.GPU)
    if most and (total := sum(_gpus_at_once(spec, task) for task in tasks)) > most * GPU_PARTS:
        asked = Unit.GPU.amount(as_gpus(total))
        raise rules.violation("MaxGpus", f"up to {most}", f"tasks that could take {asked} at once")


def _gpus_at_once(spec: JobSpec, task: TaskSpec) -> int:
    """In `GPU_PARTS`."""
    least, most = task.unit_range
    nodes = 1 if spec.single_node or task.single_node else most
    if layout := spec.layout:
        nodes = layout.most_nodes or layout.nodes or layout.tasks
    each = task.gpus * nodes
    if layout and layout.gpus_per_task:  # On each further node, one more GPU may be used only in part.
        tasks = layout.on(nodes).tasks
        each = max(each, layout.gpus_for(tasks + (nodes - 1) * (layout.tasks_per_gpu - 1)))
    runs = INT32_MAX if task.type is TaskType.SERVICE else task.sweep.count if task.sweep else 1
    room = (spec.resources or Resources()).max or INT32_MAX
    share = 0 if task.type.per_node else parts_of(spec.gpu_share) * nodes
    return (each * GPU_PARTS + share) * min(runs, max(room // least, 1))

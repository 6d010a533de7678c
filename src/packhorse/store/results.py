"""Reads a job's runs as rows, by element, task and sub-task. A page costs the same wherever it begins."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, select

from packhorse.model.api.results import ResultRow, ResultRows, RowPlace, Value
from packhorse.model.spec.states import TaskState, TaskType
from packhorse.store import elements, schema
from packhorse.store.dialects import first_number, text_at
from packhorse.store.usage import job_row

PAGE_ROWS = 2000
_MEMBERS_AT_ONCE = 100

_job, _task, _run = schema.jobs.c, schema.tasks.c, schema.subtasks.c
_KEY = _run.job_id, _run.task_id, _run.number
_ENDS = (
    _run.state,
    _run.exit_code,
    _run.nodes,
    _run.seconds,
    _run.user_seconds + _run.kernel_seconds,
    _run.peak_memory_kb,
)


class _Member(NamedTuple):
    """The job itself, or an element of its array."""

    id: int
    stored_as: int
    element: int | None


class _Stretch(NamedTuple):
    """Consecutive sub-tasks of one task."""

    member: _Member
    task: Row[Any]
    numbers: range


def page(connection: Connection, job_id: int, whole_array: bool, place: RowPlace, now: float) -> ResultRows:
    """With `whole_array`, the id of an array stands for all of its elements."""
    job = job_row(connection, job_id)
    count = job.element.count if whole_array and job.element and job.element.array_id == job_id else 1
    ids = range(max(place.job, job_id - count + 1), job_id + 1)
    members = _members(connection, ids[:PAGE_ROWS])
    following = RowPlace(job=ids[PAGE_ROWS]) if len(ids) > PAGE_ROWS else None
    stretches, room = [], PAGE_ROWS
    for stretch in _stretches(connection, members, place):
        if numbers := stretch.numbers[:room]:
            stretches.append(stretch._replace(numbers=numbers))
        if len(stretch.numbers) > room:
            following = RowPlace(job=stretch.member.id, task=stretch.task.id, subtask=stretch.numbers[room])
            break
        room -= len(numbers)
    names = [] if place.job else _parameter_names(connection, job)
    return ResultRows(names, list(_rows(connection, stretches, now)) if stretches else [], following)


def _members(connection: Connection, ids: range) -> list[_Member]:
    """Those that have not been purged."""
    rows = connection.execute(select(_job.id, _job.element).where(_job.id.between(ids.start, ids.stop - 1)))
    found = {row.id: _Member(row.id, row.id, row.element and row.element.index) for row in rows}
    for job_id, waiting in elements.holding(connection, set(ids) - found.keys()).items():
        found[job_id] = _Member(job_id, waiting.job_id, waiting.index_of(job_id))
    return sorted(found.values())


def _stretches(connection: Connection, members: list[_Member], place: RowPlace) -> Iterator[_Stretch]:
    for start in range(0, len(members), _MEMBERS_AT_ONCE):
        some = members[start : start + _MEMBERS_AT_ONCE]
        tasks: dict[int, list[Row[Any]]] = {member.stored_as: [] for member in some}
        own = (
            select(schema.tasks).where(_task.job_id.in_(list(tasks)), ~_task.per_node).order_by(_task.job_id, _task.id)
        )
        if len(members) == 1:  # Every task has a row, but for a service that has yet to start, and a job has only one.
            own = own.where(_task.id >= place.task).limit(PAGE_ROWS + 2)
        for task in connection.execute(own):
            tasks[task.job_id].append(task)
        for member in some:
            for task in tasks[member.stored_as]:
                if (member.id, task.id) >= (place.job, place.task):
                    first = max(place.subtask, 1) if (member.id, task.id) == (place.job, place.task) else 1
                    yield _Stretch(member, task, range(first, task.total + 1))


def _parameter_names(connection: Connection, job: Row[Any]) -> list[str]:
    own = select(_task.id).where(_task.job_id == job.id, ~_task.per_node)
    kind = text_at(connection, _task.spec, "type")
    has_several = len(connection.execute(own.limit(2)).all()) > 1
    has_sweep = connection.scalar(own.where(kind != TaskType.BASIC.value).limit(1))
    has_inputs = connection.scalar(select(schema.inputs.c.task_id).filter_by(job_id=job.id).limit(1))
    is_element = job.element is not None
    groups = [
        (is_element, ["job", "element"] if has_sweep else ["job"]),
        (has_several, ["task", "name"]),
        (has_sweep or is_element, ["index"]),
        (has_inputs, ["input"]),
    ]
    return [name for applies, names in groups if applies for name in names]


def _rows(connection: Connection, stretches: list[_Stretch], now: float) -> Iterator[ResultRow]:
    ends = select(*_KEY, *_ENDS)
    ended = {row[:3]: row[3:] for which in _among(_KEY, stretches) for row in connection.execute(ends.where(*which))}
    lease = schema.leases.c
    first = lease.job_id, lease.task_id, first_number(connection, lease.numbers)
    leases = select(*first, lease.node, lease.start_time).where(lease.start_time > 0)  # Else it waits in line.
    running = {row[:3]: row for which in _among(first, stretches) for row in connection.execute(leases.where(*which))}
    for stretch in stretches:
        member, task, numbers = stretch
        for number, parameters in zip(numbers, _parameters(connection, stretch), strict=True):
            key = member.id, task.id, number
            if leased := running.get(key):
                yield ResultRow(parameters, task.state, None, leased.node, round(max(0, now - leased.start_time), 3))
            elif (end := ended.get(key)) and end[0] is not TaskState.QUEUED:
                yield _ended_row(parameters, *end)
            elif task.spec.type is not TaskType.SERVICE:  # Its old instances are among the attempts.
                yield ResultRow(parameters, task.default_state)


def _ended_row(
    parameters: dict[str, Value], state: TaskState, code: int | None, nodes: str, seconds: float, cpu: float, kb: int
) -> ResultRow:
    if not nodes:  # It never ran.
        return ResultRow(parameters, state)
    node = nodes.partition(" ")[0]
    return ResultRow(parameters, state, code, node, round(seconds, 3), round(cpu, 3), round(kb / 1024, 1))


def _parameters(connection: Connection, stretch: _Stretch) -> Iterator[dict[str, Value]]:
    member, task, numbers = stretch
    spec, size, block = task.spec, schema.INPUTS_PER_ROW, schema.inputs.c
    shared: dict[str, Value] = {"task": task.id, "name": spec.name}
    if member.element is not None:
        shared |= {"job": member.id, "element": member.element, "index": member.element}  # Unless a sweep has one.
    if spec.type is TaskType.BASIC:
        yield shared
        return
    wanted = block.block.between((numbers[0] - 1) // size, (numbers[-1] - 1) // size)
    blocks = select(block.block, block.texts).where(block.job_id == task.job_id, block.task_id == task.id, wanted)
    inputs = {row.block: row.texts for row in connection.execute(blocks)}
    for number in numbers:
        parameters = shared | {"index": spec.index(number)}
        if inputs:
            parameters["input"] = inputs[(number - 1) // size][(number - 1) % size]
        yield parameters


def _among(key: tuple[Any, Any, Any], stretches: list[_Stretch]) -> Iterator[list[Any]]:
    """Conditions that together find the stretches by an index: one for each long one, and one for all the others."""
    job, task, number = key
    for each in stretches:
        if len(each.numbers) > 1:
            yield [job == each.member.id, task == each.task.id, number.between(each.numbers[0], each.numbers[-1])]
    if singles := [(each.member.id, each.task.id, each.numbers[0]) for each in stretches if len(each.numbers) == 1]:
        yield [column.in_(set(values)) for column, values in zip(key, zip(*singles, strict=True), strict=True)]

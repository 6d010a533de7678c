"""Writes one batch of the scheduler's changes."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from msgspec.structs import asdict, replace
from sqlalchemy import Connection, Executable, Table, bindparam, delete, insert, select, update
from sqlalchemy.dialects import sqlite

from packhorse.model.api import Receipt
from packhorse.model.records import Changes, Erasure, JobRecord, SubtaskRecord, TaskRecord
from packhorse.store import schema

PURGE_ROWS = 2000
"""How many rows one step of a purge deletes from one table."""


class _Rows:
    """The statements that keep a table in step with records whose fields are named as its columns are."""

    def __init__(self, table: Table, fixed: Iterable[str] = ()) -> None:
        self._keys = [column.name for column in table.primary_key]
        self._fields = [column.name for column in table.columns if column.name not in fixed]
        self._changing = [name for name in self._fields if name not in self._keys]
        by_key = [table.c[name] == bindparam(f"key_{name}") for name in self._keys]
        self.put = _upsert(table, self._keys)
        self._update = update(table).where(*by_key)
        self._delete = delete(table).where(*by_key)

    def row(self, record: object) -> dict[str, Any]:
        return {name: getattr(record, name) for name in self._fields}

    def update(self, connection: Connection, records: Iterable[object]) -> None:
        rows = [
            {f"key_{name}": getattr(record, name) for name in self._keys}
            | {name: getattr(record, name) for name in self._changing}
            for record in records
        ]
        _execute(connection, self._update, rows)

    def mirror(self, connection: Connection, records: Mapping[Any, object | None]) -> None:
        gone = (key if isinstance(key, tuple) else (key,) for key, record in records.items() if record is None)
        keys = [{f"key_{name}": part for name, part in zip(self._keys, key, strict=True)} for key in gone]
        _execute(connection, self._delete, keys)
        _execute(connection, self.put, [self.row(record) for record in records.values() if record is not None])


def _upsert(table: Table, keys: list[str]) -> Executable:
    statement = sqlite.insert(table)
    values = {column.name: statement.excluded[column.name] for column in table.columns if column.name not in keys}
    return statement.on_conflict_do_update(keys, set_=values)


def _execute(connection: Connection, statement: Executable, rows: list[dict[str, Any]]) -> None:
    if rows:
        connection.execute(statement, rows)


_CLUSTER = _Rows(schema.cluster, fixed=["id"])
_NODES = _Rows(schema.nodes)
_JOBS = _Rows(schema.jobs, fixed=["spec", "name", "project"])
_TASKS = _Rows(schema.tasks, fixed=["spec", "per_node"])
_LEASES = _Rows(schema.leases)
_HOLDINGS = _Rows(schema.holdings)
_PUT_SUBTASK = insert(schema.subtasks).prefix_with("OR REPLACE")
_ERASE_SUBTASKS = delete(schema.subtasks).where(
    schema.subtasks.c.job_id == bindparam("job"),
    schema.subtasks.c.task_id == bindparam("task"),
    schema.subtasks.c.number.between(bindparam("first"), bindparam("last")),
)
_ADD_HISTORY = insert(schema.history)
_ADD_REQUEST = insert(schema.requests)


def write(connection: Connection, changes: Changes, receipts: Mapping[str, Receipt]) -> None:
    """`receipts` are the replies to keep, by request key."""
    if changes.cluster:
        connection.execute(_CLUSTER.put, _CLUSTER.row(changes.cluster) | {"id": 1})
    _NODES.mirror(connection, changes.nodes)
    _execute(connection, _JOBS.put, [_whole_job(job) for job in changes.defined_jobs.values()])
    _JOBS.update(connection, (job for key, job in changes.jobs.items() if key not in changes.defined_jobs))
    _add_tasks(connection, list(changes.new_tasks.values()))
    _TASKS.update(connection, (task for key, task in changes.tasks.items() if key not in changes.new_tasks))
    _write_subtasks(connection, changes.subtasks)
    _LEASES.mirror(connection, changes.leases)
    _HOLDINGS.mirror(connection, changes.holdings)
    _execute(connection, _ADD_HISTORY, [asdict(entry) for entry in changes.history])
    replies = [{"key": key, "job_id": receipt.job_id, "receipt": receipt} for key, receipt in receipts.items()]
    _execute(connection, _ADD_REQUEST, replies)
    if changes.purged_jobs:
        doomed = schema.jobs.c.id.in_(changes.purged_jobs)
        connection.execute(insert(schema.purged_jobs).from_select(["job_id"], select(schema.jobs.c.id).where(doomed)))
        connection.execute(delete(schema.jobs).where(doomed))
        connection.execute(delete(schema.requests).where(schema.requests.c.job_id.in_(changes.purged_jobs)))


def purge_some(connection: Connection) -> bool:
    """Delete a bounded number of the rows that purged jobs have left. True if there may be more."""
    jobs = connection.scalars(select(schema.purged_jobs.c.job_id).limit(100)).all()
    if not jobs:
        return False
    for table in (schema.subtasks, schema.history):
        (key,) = table.primary_key
        some = select(key).where(table.c.job_id.in_(jobs)).limit(PURGE_ROWS)
        if connection.execute(delete(table).where(key.in_(some))).rowcount == PURGE_ROWS:
            return True
    for table in (schema.tasks, schema.inputs, schema.purged_jobs):
        connection.execute(delete(table).where(table.c.job_id.in_(jobs)))
    return True


def add_token(connection: Connection, digest: str, user: str, now: float) -> None:
    connection.execute(insert(schema.tokens), {"digest": digest, "user": user, "create_time": now})


def _whole_job(job: JobRecord) -> dict[str, Any]:
    return _JOBS.row(job) | {"spec": job.spec, "name": job.spec.name.lower(), "project": job.spec.project.lower()}


def _add_tasks(connection: Connection, tasks: list[TaskRecord]) -> None:
    rows = [
        _TASKS.row(task) | {"spec": replace(task.spec, inputs=[]), "per_node": task.spec.type.per_node}
        for task in tasks
    ]
    _execute(connection, _TASKS.put, rows)
    size = schema.INPUTS_PER_ROW
    blocks = [
        {
            "job_id": task.job_id,
            "task_id": task.id,
            "block": first // size,
            "texts": task.spec.inputs[first : first + size],
        }
        for task in tasks
        for first in range(0, len(task.spec.inputs), size)
    ]
    _execute(connection, insert(schema.inputs), blocks)


def _write_subtasks(connection: Connection, steps: list[SubtaskRecord | Erasure]) -> None:
    for erasing, run in groupby(steps, key=lambda step: isinstance(step, Erasure)):
        if erasing:
            spans = [
                {"job": step.job_id, "task": step.task_id, "first": first, "last": last}
                for step in run
                if isinstance(step, Erasure)
                for first, last in step.spans
            ]
            _execute(connection, _ERASE_SUBTASKS, spans)
        else:
            _execute(connection, _PUT_SUBTASK, [asdict(step) for step in run])

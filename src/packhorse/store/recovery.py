"""Reads back what the scheduler needs: all live work at a start, and an ended job when someone wants to change it."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Table, bindparam, func, select

from packhorse.model import records
from packhorse.model.errors import NotFound
from packhorse.model.node_pools import NodePoolTerms
from packhorse.model.quotas import Quota
from packhorse.model.ranges import RangeSet
from packhorse.model.spec import grid
from packhorse.model.spec.settings import with_inert_adopted
from packhorse.model.spec.states import JobState, TaskState
from packhorse.model.templates.template import DEFAULT
from packhorse.store import elements, schema
from packhorse.store.documents import Collection
from packhorse.store.prepared import Selection
from packhorse.store.schema import from_row

NODE_POOLS = Collection("supplies", NodePoolTerms)
QUOTAS = Collection("quotas", Quota)
TALLIES = Collection("tallies", records.Tally)
LIVE = schema.jobs.c.state.in_([state for state in JobState if not state.ended])
ONE_JOB = Selection(select(schema.jobs).where(schema.jobs.c.id == bindparam("job")))
_ONE_TEMPLATE = Selection(select(schema.templates).where(schema.templates.c.key == bindparam("template")))


def is_new(connection: Connection) -> bool:
    return connection.scalar(select(schema.cluster.c.id)) is None


def load_cluster(connection: Connection) -> records.ClusterRecord:
    row = connection.execute(select(schema.cluster)).one()
    return from_row(records.ClusterRecord, row, settings=with_inert_adopted(row.settings))


def load_snapshot(connection: Connection) -> records.Snapshot:
    nodes = [from_row(records.NodeRecord, row) for row in connection.execute(select(schema.nodes))]
    hooks = [from_row(records.HookRecord, row) for row in connection.execute(select(schema.hooks))]
    shares = [from_row(records.ShareRecord, row) for row in connection.execute(select(schema.shares))]
    jobs = _load(connection, LIVE)
    reservations, templates = load_reservations(connection), load_templates(connection)
    node_pools = list(NODE_POOLS.items(connection).values())
    cluster, quotas, tallies = load_cluster(connection), QUOTAS.items(connection), TALLIES.items(connection)
    return records.Snapshot(cluster, nodes, jobs, hooks, reservations, shares, templates, node_pools, quotas, tallies)


def load_templates(connection: Connection) -> list[records.TemplateRecord]:
    rows = connection.execute(select(schema.templates).order_by(schema.templates.c.id))
    found = [records.built_in_template(), *(from_row(records.TemplateRecord, row) for row in rows)]
    return list({record.key: record for record in found}.values())


def load_template(connection: Connection, name: str) -> records.TemplateRecord | None:
    if row := _ONE_TEMPLATE.first(connection, template=name.lower()):
        return from_row(records.TemplateRecord, row)
    return records.built_in_template() if name.lower() == DEFAULT.lower() else None


def load_reservations(connection: Connection) -> list[records.ReservationRecord]:
    rows = connection.execute(select(schema.reservations).order_by(schema.reservations.c.name))
    return [from_row(records.ReservationRecord, row) for row in rows]


def load_jobs(connection: Connection, job_ids: Sequence[int]) -> list[records.StoredJob]:
    """For an element without a row this gives its record, and for an array whose last job is purged another."""
    found = _load_ids(connection, job_ids)
    loaded = {stored.job.id for stored in found}
    if missing := set(job_ids) - loaded:
        held = elements.holding(connection, missing)
        others = {each.job_id for each in held.values()}
        for block in _blocks(sorted(missing - held.keys())):
            others.update(elements.any_members(connection, block))
        found += _load_ids(connection, sorted(others - loaded))
    return found


def _load_ids(connection: Connection, job_ids: Sequence[int]) -> list[records.StoredJob]:
    return [job for block in _blocks(job_ids) for job in _load(connection, schema.jobs.c.id.in_(block))]


def _blocks(ids: Sequence[int]) -> Iterable[list[int]]:
    """SQL limits a list's length."""
    return (list(ids[first : first + 1000]) for first in range(0, len(ids), 1000))


def load_job_record(connection: Connection, job_id: int) -> records.JobRecord | None:
    row = ONE_JOB.first(connection, job=job_id)
    if row is None and (held := elements.holding(connection, [job_id])):
        row = ONE_JOB.first(connection, job=held[job_id].job_id)
    return from_row(records.JobRecord, row, id=job_id) if row else None


def load_step(connection: Connection, job_id: int, step_id: str) -> records.StepRecord:
    row = connection.execute(select(schema.steps).filter_by(job_id=job_id, id=step_id)).first()
    if row is None:
        raise NotFound(f"Job {job_id} has no step {step_id}. Its task may have ended.")
    ranks = connection.execute(select(schema.ranks).filter_by(job_id=job_id, step_id=step_id))
    return _step(row, ranks)


def _load(connection: Connection, which: ColumnElement[bool]) -> list[records.StoredJob]:
    def rows_of(table: Table) -> Iterable[Row[Any]]:
        chosen = table.c.job_id.in_(select(schema.jobs.c.id).where(which))
        return connection.execute(select(table).where(chosen).order_by(*table.primary_key))

    jobs = {
        row.id: records.StoredJob(from_row(records.JobRecord, row), [])
        for row in connection.execute(select(schema.jobs).where(which).order_by(schema.jobs.c.id))
    }
    inputs: dict[tuple[int, int], list[str]] = {}
    for row in rows_of(schema.inputs):
        inputs.setdefault((row.job_id, row.task_id), []).extend(row.texts)
    for row in rows_of(schema.tasks):
        spec = grid.whole(row.spec, inputs.get((row.job_id, row.id), []))
        task = from_row(records.TaskRecord, row, spec=spec)
        jobs[row.job_id].tasks.append((task, _ledger(connection, task)))
    for row in rows_of(schema.node_allocations):
        jobs[row.job_id].allocations.append(from_row(records.NodeAllocationRecord, row))
    for row in rows_of(schema.leases):
        jobs[row.job_id].leases.append(from_row(records.LeaseRecord, row))
    ranks: dict[tuple[int, str], list[Row[Any]]] = {}
    for row in rows_of(schema.ranks):
        ranks.setdefault((row.job_id, row.step_id), []).append(row)
    for row in sorted(rows_of(schema.steps), key=lambda row: len(row.id)):  # So that step 9 comes before step 10.
        jobs[row.job_id].steps.append(_step(row, ranks.get((row.job_id, row.id), ())))
    if members := [(stored, stored.job.element.array_id) for stored in jobs.values() if stored.job.element]:
        theirs = select(schema.arrays).where(schema.arrays.c.id.in_(select(schema.jobs.c.array_id).where(which)))
        arrays = {row.id: from_row(records.ArrayRecord, row) for row in connection.execute(theirs)}
        for stored, array_id in members:
            stored.array = arrays[array_id]
        for row in rows_of(schema.element_ranges):
            jobs[row.job_id].ranges.append(elements.range_of(row))
    return list(jobs.values())


def _step(row: Row[Any], ranks: Iterable[Row[Any]]) -> records.StepRecord:
    in_order = sorted(ranks, key=lambda rank: rank.number)
    return from_row(records.StepRecord, row, ranks=[from_row(records.RankRecord, rank) for rank in in_order])


def _ledger(connection: Connection, task: records.TaskRecord) -> records.Ledger:
    ledger = records.Ledger()
    if task.spec.type.per_resource or task.finished == task.total:
        return ledger
    if task.start_time is None and not task.finished + task.canceled:
        ledger.pending = RangeSet.span(1, task.total)
        return ledger
    column = schema.subtasks.c
    own = (column.job_id == task.job_id) & (column.task_id == task.id)
    count, last = connection.execute(select(func.count(), func.max(column.number)).where(own)).one()
    ledger.pending.add((last or 0) + 1, task.total)
    if count < (last or 0):
        # Sub-tasks that have no record are the gaps between those that have one, which the index alone can show.
        before = func.lag(column.number, 1, 0).over(order_by=column.number).label("before")
        steps = select(before, column.number).where(own).subquery()
        for earlier, later in connection.execute(select(steps).where(steps.c.number > steps.c.before + 1)):
            ledger.pending.add(earlier + 1, later - 1)
    if count > task.finished:
        for row in connection.execute(select(schema.subtasks).where(own, column.state != TaskState.FINISHED)):
            ledger.enter(from_row(records.SubtaskRecord, row))
    return ledger

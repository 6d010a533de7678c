"""Finds jobs by id or by time, and reads each with its lives and steps. Neither costs more for a long history."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from msgspec.structs import replace
from sqlalchemy import Connection, Row, Select, select

from packhorse.model import api, usage
from packhorse.model.api.accounts import BATCH, AccountRequest, AccountSearch, JobAccount, StepAccount
from packhorse.model.api.usage import Attempt, AttemptKind, Life
from packhorse.model.records import HOUR
from packhorse.model.spec.specs import TaskSpec
from packhorse.model.spec.states import JobState, TaskState
from packhorse.store import elements, queries, schema
from packhorse.store.history import usage as stored_usage
from packhorse.store.recovery import LIVE

_job = schema.jobs.c
_HAS_ENDED = _job.state.in_([state for state in JobState if state.ended])
_NO_TASK = TaskSpec("", allocation_only=True)
_ASSOCIATION_HOURS = 90 * 24


def search(connection: Connection, wanted: AccountSearch, visible: api.JobFilter, family: int | None) -> list[int]:
    """In order. The database does not sort them, or it might prefer reading every job in the order of its id."""
    query = queries.narrowed(select(_job.id), visible, family)
    if wanted.until is not None:
        query = query.where(_job.create_time <= wanted.until)
    if wanted.users:
        query = query.where(_job.run_as.in_(wanted.users))
    for column, names in ((_job.name, wanted.names), (_job.project, wanted.projects)):
        if names:
            query = query.where(column.in_([name.lower() for name in names]))
    if wanted.ids:
        parts = list(_by_id(connection, query, wanted.ids))
    else:
        parts = [query.where(LIVE), query.where(_HAS_ENDED, _job.end_time >= wanted.since)]
    return sorted({job_id for part in parts for job_id in connection.scalars(part)})


def _by_id(connection: Connection, query: Select[Any], ids: list[int]) -> Iterator[Select[Any]]:
    records = {each.job_id for each in elements.holding(connection, ids).values()}
    yield query.where(_job.id.in_(records.union(ids)))
    for array_id in connection.scalars(select(schema.arrays.c.id).where(schema.arrays.c.id.in_(ids))).all():
        yield query.where(elements.in_array(array_id))


def accounts(
    connection: Connection, wanted: AccountRequest, visible: api.JobFilter, family: int | None, now: float
) -> list[JobAccount]:
    chosen = queries.narrowed(select(schema.jobs).where(_job.id.in_(wanted.ids)), visible, family)
    rows = connection.execute(chosen.order_by(_job.id)).all()
    lives, infos = (
        stored_usage.lives(connection, rows, now),
        queries.with_ranges(connection, queries.job_infos(connection, rows)),
    )
    task = schema.tasks.c
    first_tasks = select(task.job_id, task.spec).where(task.job_id.in_(wanted.ids), task.id == 1)
    tasks = {row.job_id: row.spec for row in connection.execute(first_tasks)}
    found = {
        row.id: JobAccount(
            job=replace(info, spec=replace(info.spec, env={})),
            lives=lives[row.id],
            steps=[],
            step_status=row.step_status,
            stopped_by=row.stopped_by,
            workdir=tasks.get(row.id, _NO_TASK).workdir,
            gpus_per_node=tasks.get(row.id, _NO_TASK).gpus,
            peak_memory_kb=0,
        )
        for row, info in zip(rows, infos, strict=True)
    }
    if wanted.steps:
        _add_steps(connection, found, {job_id for job_id, spec in tasks.items() if not spec.allocation_only}, now)
    return list(found.values())


def _add_steps(connection: Connection, found: dict[int, JobAccount], batch_jobs: set[int], now: float) -> None:
    """The runs of a job that has many are added up by the database, and are its only step."""
    attempts: dict[int, list[Attempt]] = {key: [] for key, each in found.items() if each.job.counts.total <= 1}
    for attempt in stored_usage.attempts_of(connection, list(attempts)):
        attempts[attempt.job_id].append(attempt)
    step = schema.steps.c
    started: dict[int, list[Row[Any]]] = {key: [] for key in attempts if not found[key].job.state.ended}
    for row in connection.execute(select(schema.steps).where(step.job_id.in_(started), step.start_time.is_not(None))):
        started[row.job_id].append(row)

    for job_id, account in found.items():
        life = account.lives[-1]
        if job_id not in attempts:
            account.steps = list(_all_runs(connection, account, now))
            account.peak_memory_kb = max(
                (each.largest.peak_memory_kb for each in account.steps if each.largest), default=0
            )
            continue
        own = attempts[job_id]
        account.peak_memory_kb = max((each.peak_memory_kb for each in own if each.life == life.number), default=0)
        steps = {(each.life, each.step): _step(each) for each in own if each.step.isdecimal()}
        for row in started.get(job_id, ()):
            if row.id.isdecimal():
                steps.setdefault((life.number, row.id), _running_step(row, life))
        batches = list(_batches(account, own)) if job_id in batch_jobs else []
        account.steps = batches + sorted(steps.values(), key=lambda each: int(each.id))


def _batches(account: JobAccount, attempts: Sequence[Attempt]) -> Iterator[StepAccount]:
    """What the job's command used without `srun`'s steps. An MPI launcher's steps have no rows, and count here."""
    with_steps = {each.attempt for each in attempts if each.step.isdecimal()}
    runs: dict[int, list[Attempt]] = {}
    for each in attempts:
        if each.kind is (AttemptKind.COMMAND if each.attempt in with_steps else AttemptKind.RUN):
            runs.setdefault(each.life, []).append(each)
    for life in account.lives:
        if life is account.lives[-1] and account.job.counts.running and life.start_time:
            nodes = dict(list(life.nodes.items())[:1])
            yield StepAccount(
                id=BATCH, name=BATCH, life=life.number, state=TaskState.RUNNING, nodes=nodes, start_time=life.start_time
            )
        elif own := runs.get(life.number):
            used, nodes = usage.in_turn(*own), dict(list(own[-1].nodes.items())[:1])
            yield replace(
                _step(own[-1]), id=BATCH, name=BATCH, nodes=nodes, start_time=own[0].start_time, used=used, largest=used
            )


def _all_runs(connection: Connection, account: JobAccount, now: float) -> Iterator[StepAccount]:
    life = account.lives[-1]
    if life.start_time is None:
        return
    totals = stored_usage.job_usage(connection, account.job.id, now)
    yield StepAccount(
        id=BATCH,
        name=BATCH,
        life=life.number,
        state=TaskState(life.state.value) if life.state.ended else TaskState.RUNNING,
        exit_code=life.exit_status >> 8,
        nodes=life.nodes,
        start_time=life.start_time,
        end_time=life.end_time,
        used=totals.used,
        largest=totals.used,
    )


def _step(attempt: Attempt) -> StepAccount:
    used = usage.together(attempt)
    return StepAccount(
        id=attempt.step,
        name=attempt.name,
        life=attempt.life,
        state=attempt.state,
        end_cause=attempt.end_cause,
        exit_code=attempt.exit_code or 0,
        signal=attempt.signal,
        nodes=attempt.nodes,
        ranks=attempt.ranks,
        start_time=attempt.start_time,
        end_time=attempt.start_time + timedelta(seconds=attempt.seconds),
        used=used,
        largest=attempt.largest_rank or used,
    )


def _running_step(row: Row[Any], life: Life) -> StepAccount:
    return StepAccount(
        id=row.id,
        name=row.program.title,
        life=life.number,
        state=TaskState.RUNNING,
        nodes={node: ranks * (row.cores_per_task or 1) for node, ranks in Counter(row.places).items()},
        ranks=len(row.places),
        start_time=queries.moment(row.start_time),
    )


def recent_projects(connection: Connection, now: float) -> dict[str, set[str]]:
    """By user. A job without a project gives an empty name."""
    row, found = schema.usage.c, dict[str, set[str]]()
    used = select(row.user, row.project).where(row.end_hour > int(now // HOUR) - _ASSOCIATION_HOURS)
    for query in (used, select(_job.run_as, _job.project).where(LIVE)):
        for user, project in connection.execute(query.distinct()):
            found.setdefault(user, set()).add(project.lower())
    return found

"""The mails that have not been sent yet."""

from msgspec import Struct
from sqlalchemy import Connection, delete, insert, select

from packhorse.model.records import Notice
from packhorse.model.spec.states import JobState
from packhorse.store import elements, queries, schema

_notice, _job = schema.notices.c, schema.jobs.c


class Unsent(Struct):
    id: int
    notice: Notice


def unsent(connection: Connection, after: int, limit: int) -> list[Unsent]:
    rows = connection.execute(select(schema.notices).where(_notice.id > after).order_by(_notice.id).limit(limit))
    return [Unsent(row.id, schema.from_row(Notice, row)) for row in rows]


def array_states(connection: Connection, job_id: int) -> dict[JobState, int]:
    """How many jobs of this job's array are in each state. The scheduler cannot tell, as it forgets ended jobs."""
    array_id = connection.scalar(select(_job.array_id).where(_job.id == job_id))
    if array_id is None:
        return {}
    return queries.jobs_by_state(connection, elements.in_array(array_id))


def close(connection: Connection, done: Unsent, time: float, remark: str) -> None:
    """Forget a mail, and say in its job's history what became of it, unless the job has been purged."""
    connection.execute(delete(schema.notices).where(_notice.id == done.id))
    if connection.scalar(select(_job.id).where(_job.id == done.notice.job_id)):
        connection.execute(insert(schema.history), {"job_id": done.notice.job_id, "time": time, "text": remark})

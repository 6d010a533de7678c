"""Copies a running head's database, and makes such a copy fit to start from."""

import sqlite3
from contextlib import closing
from pathlib import Path

from sqlalchemy import Connection, delete, select, update

from packhorse.store import schema, transfer
from packhorse.store.database import open_database

JOB_ID_GAP = 1_000_000
WEB_TICKETS, WEB_SESSIONS = "web-tickets", "web-sessions"
"""The collections of signed-in browsers."""


def copy(connection: Connection, target: Path) -> None:
    """One consistent state as an SQLite file, read without holding up a commit."""
    source = connection.connection.driver_connection
    if not isinstance(source, sqlite3.Connection):
        engine = open_database(target)
        try:
            with engine.begin() as copied:
                transfer.copy_all(connection, copied)
        finally:
            engine.dispose()
        return
    with closing(sqlite3.connect(target)) as destination:
        source.backup(destination)


def prepare_restored(connection: Connection, used_job_id: int) -> int:
    """`used_job_id` is where an earlier restore had job ids go on from. Returns where they do now."""
    # The nodes have since finished and forgotten leases that the copy thinks are out. Without this, the head
    # would take those for lost messages, and start the same attempts again.
    connection.execute(update(schema.nodes).values(incarnation=""))
    # Ids that were given out after the copy must not come to mean other jobs.
    last_job_id = max(connection.scalar(select(schema.cluster.c.last_job_id)) or 0, used_job_id) + JOB_ID_GAP
    connection.execute(update(schema.cluster).values(last_job_id=last_job_id))
    # Any browser may have signed out since.
    connection.execute(delete(schema.documents).where(schema.documents.c.collection.in_((WEB_TICKETS, WEB_SESSIONS))))
    return last_job_id

"""Picks the active one of the heads that share a PostgreSQL database.

A head is in charge while one of its database sessions holds an advisory lock, and it writes through that alone. So
the server does the fencing: once the session has ended, nothing more of that head's can be committed. A head that dies
frees the lock at once. One that is frozen or cut off keeps it, until a standby sees that its session has been silent
for too long, and ends it. No clocks are compared.
"""

import time

from msgspec import Struct
from sqlalchemy import URL, Connection, text
from sqlalchemy.exc import DBAPIError

from packhorse.model.errors import PackhorseError
from packhorse.store import database, postgres, recovery
from packhorse.store.documents import Collection

PULSE_SECONDS = 0.5
SILENCE_SECONDS = 5

_LOCK = 0x7061636B
_TERM = Collection("term", int)
# A session that runs a long statement is not silent. One that waits for its client in the middle of a statement is.
_HOLDER = text(f"""
    SELECT pid, query_start, state <> 'active' OR wait_event_type IS NOT DISTINCT FROM 'Client' AS waiting
    FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND classid = 0 AND objid = {_LOCK} AND datname = current_database()
""")


class LeaderLock(Struct, frozen=True):
    session: Connection
    term: int


def try_lock(connection: Connection) -> bool:
    """Take the leader lock if it is free. It is held until the connection closes."""
    return bool(connection.scalar(text(f"SELECT pg_try_advisory_lock({_LOCK})")))


def check_server(connection: Connection) -> None:
    for name, needed in (("server_encoding", "UTF8"), ("track_activities", "on"), ("transaction_read_only", "off")):
        if (value := connection.scalar(text(f"SHOW {name}"))) != needed:
            raise PackhorseError(f"The database has {name} = {value}, and a head needs {needed}.")


class Candidate:
    def __init__(self, url: URL, *, set_up: bool) -> None:
        """With `set_up`, the database must hold a cluster."""
        self.engine, self._name, self._set_up = postgres.engine_for(url), postgres.show(url), set_up
        self._session: Connection | None = None
        self._last_sign: object = None
        self._last_sign_time = 0.0

    def attempt(self) -> LeaderLock | str:
        """The lock, or why not yet. It is to be called a few times a second."""
        try:
            session = self._session = self._session or self.engine.connect()
            with session.begin():
                if not try_lock(session):
                    self._depose_if_silent(session)
                    return "another head is in charge"
            with session.begin():  # A new transaction, which sees all that the last head committed.
                return LeaderLock(session, self._begin_term(session))
        except DBAPIError as error:
            self.withdraw()
            return f"cannot use the database {self._name}: {postgres.cause_of(error)}"

    def withdraw(self) -> None:
        if self._session:
            self._session.invalidate()
        self._session = self._last_sign = None

    def _depose_if_silent(self, session: Connection) -> None:
        holder = session.execute(_HOLDER).first()
        sign = holder and holder.waiting and holder.query_start and (holder.pid, holder.query_start)
        if not sign or sign != self._last_sign:
            self._last_sign, self._last_sign_time = sign, time.monotonic()
        elif time.monotonic() - self._last_sign_time > SILENCE_SECONDS:
            session.execute(text("SELECT pg_terminate_backend(CAST(:pid AS int))"), {"pid": sign[0]})

    def _begin_term(self, session: Connection) -> int:
        database.migrate(session, self._name)
        if self._set_up and recovery.is_new(session):
            raise PackhorseError(f"The database {self._name} holds no cluster. Restore it, or name another.")
        # Every write is by key. A plan that was made while a table was small would scan it for as long as it is kept.
        session.execute(text("SET enable_seqscan = off"))
        term = (_TERM.get(session, "") or 0) + 1
        _TERM.put(session, "", term)
        return term

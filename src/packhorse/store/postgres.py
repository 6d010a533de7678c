"""Connects to a PostgreSQL database, and makes it behave as the rest of the store expects."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from packhorse.model.errors import InvalidRequest, PackhorseError, Unavailable

_SEVERAL_HOSTS = re.compile(r"(?P<before>\w+://(?:[^/?]*@)?)(?P<hosts>[^/?@]*,[^/?@]*)(?P<after>(?:[/?].*)?)")
# A server that has gone without a word must be noticed in seconds. The URL may say otherwise.
_PATIENCE = {"connect_timeout": "5", "tcp_user_timeout": "5000", "keepalives_idle": "5", "keepalives_interval": "1"}
# The site's time limits would end a healthy head's term; which of them exist depends on the server's version.
# The keepalives end the database sessions of a vanished head, whose open transactions would hold up a migration.
_SETTINGS = """
    SET jit = off;
    SELECT set_config(name, '0', false) FROM pg_settings WHERE name IN (
        'statement_timeout', 'lock_timeout', 'transaction_timeout',
        'idle_session_timeout', 'idle_in_transaction_session_timeout'
    );
    SET tcp_keepalives_idle = 10;
    SET tcp_keepalives_interval = 5;
    SET tcp_user_timeout = 30000;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""


def parse(text: str) -> URL:
    try:
        url = _with_hosts_as_options(text.strip())
    except (ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("postgresql", "postgres"):
        raise InvalidRequest("A database is named as postgresql://USER@HOST:PORT/NAME. Without one, SQLite is used.")
    # Part of a password would be taken for the host, and be looked up and shown.
    if text.count("@") > (url.username or "").count("@") + 1 or "=" in (url.host or ""):
        raise InvalidRequest("In a database's URL, an @ in the password or in an option is written as %40.")
    return url.set(drivername="postgresql")


def _with_hosts_as_options(text: str) -> URL:
    """libpq takes `a:5432,b:5432` for a database that fails over. SQLAlchemy takes such a list only as options."""
    if not (found := _SEVERAL_HOSTS.fullmatch(text)):
        return make_url(text)
    hosts = [urlsplit(f"//{each}") for each in found["hosts"].split(",")]
    url = make_url(found["before"] + found["after"])
    listed = {
        "host": ",".join(unquote(each.hostname or "") for each in hosts),
        "port": ",".join(str(each.port or "") for each in hosts),
    }
    return url.set(query={"target_session_attrs": "read-write", **url.query, **listed})


def show(url: URL) -> str:
    """Without its password, which may also be among the options."""
    hosts = {name: url.query[name] for name in ("host", "port") if name in url.query}
    return unquote(url.set(query=hosts).render_as_string(hide_password=True))


def engine_for(url: URL) -> Engine:
    options = _PATIENCE | {"application_name": "packhorse"} | dict(url.query) | {"client_encoding": "utf8"}
    try:
        engine = create_engine(
            url.set(drivername="postgresql+psycopg", query=options),
            connect_args={"context": _adapters()},
            poolclass=NullPool,
            isolation_level="REPEATABLE READ",  # So that a reader sees one state, as it does in SQLite.
            use_native_hstore=False,
        )
    except ArgumentError as error:
        raise InvalidRequest(f"Cannot use the database {show(url)}: {error}.") from None

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        connection.execute(_SETTINGS)
        connection.commit()

    @event.listens_for(engine, "do_executemany")
    def copy(cursor: Any, statement: str, rows: list[Any], context: Any) -> bool:
        """SQLAlchemy has no COPY. Run from here, one fails as any statement does, and ends a lost session."""
        if types := context.execution_options.get("copy_types"):
            with cursor.copy(statement) as stream:
                stream.set_types(types)
                for row in rows:
                    stream.write_row(row)
        return bool(types)

    return engine


@contextmanager
def transaction(url: URL) -> Iterator[Connection]:
    """For a command that sets a head up, and is to stop at the first trouble."""
    try:
        with engine_for(url).begin() as connection:
            yield connection
    except DBAPIError as error:
        raise Unavailable(f"Cannot use the database {show(url)}: {cause_of(error)}") from None


def cause_of(error: DBAPIError) -> str:
    return str(error.orig).strip().partition("\n")[0].rstrip(".") + "."


@cache
def _adapters() -> Any:
    try:
        import psycopg
        from psycopg import abc, adapt
    except ImportError:
        raise PackhorseError("PostgreSQL needs psycopg, which comes with Packhorse's extra `postgres`.") from None

    class TextWithoutNul(adapt.Dumper):
        """A message may quote a program's output, and PostgreSQL's text cannot hold a NUL."""

        def dump(self, obj: str) -> bytes:
            return obj.replace("\0", "\ufffd").encode()

    class PlainNumber(adapt.Loader):
        """A sum of integers would be a Decimal."""

        def load(self, data: abc.Buffer) -> float:
            text = bytes(data)
            return float(text) if b"." in text else int(text)

    adapters = adapt.AdaptersMap(psycopg.adapters)
    adapters.register_dumper(str, TextWithoutNul)
    adapters.register_loader("numeric", PlainNumber)
    return adapters

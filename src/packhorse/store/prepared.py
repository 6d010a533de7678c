"""The statements that every job runs, compiled once.

SQLAlchemy's work for each call and row costs several times SQLite's own, so these go straight to SQLite's driver.
"""

import re
import sqlite3
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import cached_property, lru_cache
from itertools import chain
from operator import itemgetter
from typing import TYPE_CHECKING, Any, cast

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import DBAPIError
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.dml import UpdateBase

from packhorse.store.dialects import is_postgresql
from packhorse.store.schema import Json, to_json

if TYPE_CHECKING:  # It takes as long to load as a command takes to run, and most heads do without.
    from sqlalchemy.dialects import postgresql

Row = tuple[Any, ...]

_BLOCK = 100
LEAST_TO_COPY = 50
_MOST_JSON_BYTES = 32 * 2**20
"""In one statement, unless one row is larger. PostgreSQL refuses a value of more than 256 MiB."""
_NUL_IN_JSON = re.compile(r"(?<!\\)((?:\\\\)*)\\u0000")


class Selection:
    """A query whose values are given by name. It must run within a transaction, unless it is the only one."""

    def __init__(self, statement: sa.Select[Any]) -> None:
        self.statement = statement
        self._sql = lru_cache(32)(self._expand)

    def all(self, connection: sa.Connection, **given: Any) -> Sequence[sa.Row[Any]]:
        if is_postgresql(connection):
            return connection.execute(self.statement, given).all()
        values, lengths = [], []
        for name, default in self._parameters:
            if isinstance(value := given.get(name, default), list):
                values += value
                lengths.append((name, len(value)))
            else:
                values.append(value)
        return list(map(self._row, _run_on_sqlite(connection, self._sql(tuple(lengths)), [values])))

    def first(self, connection: sa.Connection, **given: Any) -> sa.Row[Any] | None:
        return next(iter(self.all(connection, **given)), None)

    @cached_property
    def _compiled(self) -> SQLCompiler:
        return self.statement.compile(dialect=sqlite.dialect())

    @cached_property
    def _parameters(self) -> list[tuple[str, Any]]:
        return [(name, self._compiled.binds[name].value) for name in self._compiled.positiontup or ()]

    def _expand(self, lengths: tuple[tuple[str, int], ...]) -> str:
        """The text for lists of these lengths."""
        values = dict(self._parameters) | {name: [None] * length for name, length in lengths}
        return self._compiled.construct_expanded_state(values).statement

    @cached_property
    def _row(self) -> Callable[[Row], sa.Row[Any]]:
        """Makes of the driver's row one that can stand for SQLAlchemy's."""
        columns, dialect = self.statement.selected_columns, self._compiled.dialect
        base: Any = namedtuple("Row", columns.keys())  # type: ignore[misc]
        kind: Any = type("Row", (base,), {"_mapping": property(base._asdict), "__slots__": ()})
        found = (column.type.dialect_impl(dialect).result_processor(dialect, None) for column in columns)
        decoders = [(position, decode) for position, decode in enumerate(found) if decode]

        def row(stored: Row) -> sa.Row[Any]:
            values = list(stored)
            for position, decode in decoders:
                if values[position] is not None:
                    values[position] = decode(values[position])
            return cast("sa.Row[Any]", kind._make(values))

        return row


class Prepared:
    """Runs a statement for rows whose values come in the order of `names`."""

    def __init__(self, statement: UpdateBase, names: Sequence[str], columns: Sequence[str] | None = None) -> None:
        """`columns` are those that it sets, if not all of `names` are."""
        self._statement, self._names = statement, list(names)
        self._columns = list(names if columns is None else columns)

    @cached_property
    def _compiled(self) -> SQLCompiler:
        return self._compile(sqlite.dialect())

    @cached_property
    def _json(self) -> list[int]:
        return [at for at, name in enumerate(self._names) if isinstance(self._compiled.binds[name].type, Json)]

    def run(self, connection: sa.Connection, rows: Iterable[Row]) -> None:
        if listed := list(rows):
            self.run_encoded(connection, list(map(self._encode, listed)) if self._json else listed)

    def run_encoded(self, connection: sa.Connection, rows: list[Row]) -> None:
        """For rows whose JSON is text already."""
        if rows:
            (self._on_postgresql if is_postgresql(connection) else self._on_sqlite)(connection, rows)

    def _on_sqlite(self, connection: sa.Connection, rows: list[Row]) -> None:
        # Each statement gives up the interpreter's lock and waits for it again, so rows go in blocks.
        whole = len(rows) - len(rows) % _BLOCK if len(rows) >= _BLOCK and self._block_sql else 0
        for first in range(0, whole, _BLOCK):
            _run_on_sqlite(connection, self._block_sql, [tuple(chain.from_iterable(rows[first : first + _BLOCK]))])
        if rows[whole:]:
            _run_on_sqlite(connection, self._compiled.string, rows[whole:])

    @cached_property
    def _block_sql(self) -> str:
        if (statement := self._for_a_block()) is None:
            return ""
        compiled = statement.compile(dialect=sqlite.dialect())
        assert isinstance(compiled, SQLCompiler) and compiled.positiontup == self._names * _BLOCK, compiled
        return str(compiled)

    def _for_a_block(self) -> UpdateBase | None:
        """The statement for a block of rows, if there is one."""
        return None

    def _on_postgresql(self, connection: sa.Connection, rows: list[Row]) -> None:
        connection.exec_driver_sql(self._postgresql_sql, rows)

    @cached_property
    def _postgresql_sql(self) -> str:
        return str(self._compile(_postgresql()))

    def _compile(self, dialect: sa.Dialect) -> SQLCompiler:
        compiled = self._statement.compile(dialect=dialect, column_keys=self._columns, for_executemany=True)
        assert isinstance(compiled, SQLCompiler) and compiled.positiontup == self._names, compiled
        return compiled

    def _encode(self, row: Row) -> Row:
        values = list(row)
        for position in self._json:
            values[position] = to_json(values[position])
        return tuple(values)


class Deletion(Prepared):
    """Deletes the rows that have the given primary keys."""

    def __init__(self, table: sa.Table) -> None:
        self._table, key = table, table.primary_key.columns
        super().__init__(
            sa.delete(table).where(*(column == sa.bindparam(column.key) for column in key)), key.keys(), []
        )

    def _for_a_block(self) -> UpdateBase | None:
        column, *others = self._table.primary_key
        return None if others else sa.delete(self._table).where(column.in_([sa.bindparam(column.key)] * _BLOCK))


class Clash(Enum):
    """What becomes of the row that already has a new row's key."""

    UPDATE = auto()
    REPLACE = auto()
    """The columns that are not given get fresh defaults too."""
    ADD = auto()


class Insertion(Prepared):
    """PostgreSQL gets all of the rows as one JSON value, which costs a tenth of sending their values one by one.

    Many rows that cannot clash go by COPY, which costs half of that.
    """

    def __init__(
        self, table: sa.Table, names: Sequence[str] = (), clash: Clash | None = None, key: Sequence[str] = ()
    ) -> None:
        """By default `names` are all of the columns, and `key` is the primary key."""
        self._table, self._clash = table, clash
        self._key = list(key or table.primary_key.columns.keys())
        super().__init__(self._into_sqlite(sqlite.insert(table)), names or table.columns.keys())

    def _for_a_block(self) -> UpdateBase:
        row: dict[str, Any] = {name: sa.bindparam(name) for name in self._names}
        return self._into_sqlite(sqlite.insert(self._table).values([row] * _BLOCK))

    def _into_sqlite(self, insert: sqlite.Insert) -> UpdateBase:
        return insert.prefix_with("OR REPLACE") if self._clash is Clash.REPLACE else self._settling(insert)

    def _on_postgresql(self, connection: sa.Connection, rows: list[Row]) -> None:
        if self._clash is None and len(rows) >= LEAST_TO_COPY and not self._has_nul(rows):
            connection.exec_driver_sql(self._copy_sql, rows, {"copy_types": self._types})
            return
        if self._clash in (Clash.UPDATE, Clash.REPLACE):  # One statement may not change a row twice.
            key_of = itemgetter(*map(self._names.index, self._key))
            last = {key_of(row): position for position, row in enumerate(rows)}
            rows = rows if len(last) == len(rows) else [rows[position] for position in sorted(last.values())]
        for first in range(0, len(rows), 50 * _BLOCK):
            for content in _as_json(rows[first : first + 50 * _BLOCK]):
                connection.exec_driver_sql(self._postgresql_sql, (content,))

    @cached_property
    def _postgresql_sql(self) -> str:
        from sqlalchemy.dialects import postgresql

        def value(position: int, name: str) -> Any:
            text, kind = sa.literal_column(f"(value ->> {position})", sa.Text), self._table.c[name].type
            return (
                sa.func.decode(text, sa.literal_column("'base64'"))
                if isinstance(kind, sa.LargeBinary)
                else sa.cast(text, kind)
            )

        rows = sa.func.jsonb_array_elements(sa.cast(sa.bindparam("rows", type_=sa.Text), postgresql.JSONB))
        source = sa.select(*(value(position, name) for position, name in enumerate(self._names))).select_from(rows)
        statement = self._settling(postgresql.insert(self._table).from_select(self._names, source))
        return str(statement.compile(dialect=_postgresql()))

    def _has_nul(self, rows: list[Row]) -> bool:
        """COPY would refuse it."""
        texts = (map(itemgetter(position), rows) for position, kind in enumerate(self._types) if kind == "text")
        return any("\0" in "".join(filter(None, column)) for column in texts)

    @cached_property
    def _types(self) -> list[str]:
        found = (self._table.c[name].type.compile(_postgresql()).lower() for name in self._names)
        return ["bigint" if kind == "integer" else kind for kind in found]  # As `dialects` has columns made.

    @cached_property
    def _copy_sql(self) -> str:
        quote = _postgresql().identifier_preparer.quote
        columns = ", ".join(quote(self._table.c[name].name) for name in self._names)
        return f"COPY {quote(self._table.name)} ({columns}) FROM STDIN (FORMAT BINARY)"

    def _settling(self, insert: "sqlite.Insert | postgresql.Insert") -> UpdateBase:
        if self._clash is None:
            return insert
        changes = {
            column.key: column + insert.excluded[column.key]
            if self._clash is Clash.ADD
            else insert.excluded[column.key]
            for column in self._table.columns
            if column.key not in self._key
        }
        return insert.on_conflict_do_update(index_elements=self._key, set_=changes)


def _run_on_sqlite(connection: sa.Connection, sql: str, rows: Sequence[Sequence[Any]]) -> list[Row]:
    """Run it for each row of values. It fails as a statement of SQLAlchemy's does."""
    driver: Any = connection.connection.dbapi_connection
    try:
        cursor: sqlite3.Cursor = driver.execute(sql, rows[0]) if len(rows) == 1 else driver.executemany(sql, rows)
        return cursor.fetchall()
    except sqlite3.Error as error:
        raise DBAPIError.instance(sql, None, error, sqlite3.Error) from error


def _as_json(rows: list[Row]) -> Iterator[str]:
    content = msgspec.json.encode(rows)
    if len(content) > _MOST_JSON_BYTES and len(rows) > 1:
        each = len(rows) * _MOST_JSON_BYTES // len(content) or 1
        del content
        for first in range(0, len(rows), each):
            yield from _as_json(rows[first : first + each])
    else:
        text = content.decode()
        yield _NUL_IN_JSON.sub(r"\1\\ufffd", text) if "\\u0000" in text else text


def _postgresql() -> sa.Dialect:
    from sqlalchemy.dialects import postgresql

    return postgresql.psycopg.dialect(paramstyle="format")  # type: ignore[no-untyped-call]

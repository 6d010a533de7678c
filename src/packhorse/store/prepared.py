"""Statements for the commit loop, compiled once. SQLAlchemy's work for each call and row costs more than SQLite's."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.dialects import sqlite
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.dml import UpdateBase

from packhorse.store.schema import Json, to_json

Row = tuple[Any, ...]


class Prepared:
    """Runs a statement for rows whose values come in the order of `names`."""

    def __init__(self, statement: UpdateBase, names: Sequence[str], columns: Sequence[str] | None = None) -> None:
        """`columns` are those that it sets, if not all of `names` are."""
        keys = list(names if columns is None else columns)
        compiled = statement.compile(dialect=sqlite.dialect(), column_keys=keys, for_executemany=True)
        assert isinstance(compiled, SQLCompiler) and compiled.positiontup == list(names), compiled
        self._sql = str(compiled)
        self._json = [position for position, name in enumerate(names) if isinstance(compiled.binds[name].type, Json)]

    def run(self, connection: Connection, rows: Iterable[Row]) -> None:
        if values := list(map(self._encode, rows) if self._json else rows):
            connection.exec_driver_sql(self._sql, values)

    def _encode(self, row: Row) -> Row:
        values = list(row)
        for position in self._json:
            values[position] = to_json(values[position])
        return tuple(values)

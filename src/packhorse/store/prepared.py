"""Statements for the commit loop, compiled once. SQLAlchemy's work for each call and row costs more than SQLite's."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.dialects import sqlite
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.dml import UpdateBase

from packhorse.store.schema import Json, to_json

Row = tuple[Any, ...]

_BLOCK = 100


class Prepared:
    """Runs a statement for rows whose values come in the order of `names`."""

    def __init__(self, statement: UpdateBase, names: Sequence[str], columns: Sequence[str] | None = None) -> None:
        """`columns` are those that it sets, if not all of `names` are."""
        keys = list(names if columns is None else columns)
        compiled = statement.compile(dialect=sqlite.dialect(), column_keys=keys, for_executemany=True)
        assert isinstance(compiled, SQLCompiler) and compiled.positiontup == list(names), compiled
        self._sql = str(compiled)
        self._block_sql = _for_a_block(self._sql)
        self._json = [position for position, name in enumerate(names) if isinstance(compiled.binds[name].type, Json)]

    def run(self, connection: Connection, rows: Iterable[Row]) -> None:
        if values := list(map(self._encode, rows) if self._json else rows):
            # Each statement gives up the interpreter's lock and waits for it again, so rows go in blocks.
            whole = len(values) - len(values) % _BLOCK if self._block_sql else 0
            for first in range(0, whole, _BLOCK):
                connection.exec_driver_sql(self._block_sql, tuple(chain.from_iterable(values[first : first + _BLOCK])))
            if values[whole:]:
                connection.exec_driver_sql(self._sql, values[whole:])

    def _encode(self, row: Row) -> Row:
        values = list(row)
        for position in self._json:
            values[position] = to_json(values[position])
        return tuple(values)


def _for_a_block(sql: str) -> str:
    """The statement for a block of rows, if it is an insert or a delete by one key."""
    if values := re.search(r"(?<= VALUES )\([?, ]+\)", sql):
        return sql.replace(values[0], ", ".join([values[0]] * _BLOCK))
    if sql.startswith("DELETE") and sql.count("?") == 1:
        return f"{sql.removesuffix('= ?')}IN ({', '.join('?' * _BLOCK)})"
    return ""

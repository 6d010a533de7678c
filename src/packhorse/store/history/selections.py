"""The rows of a job that meet some conditions, in some order.

Parameters are arithmetic and results are JSON, so neither database could sort by them. The rows are instead copied to
a temporary SQLite file. That sorts a million in little memory, and keeps the pages consistent while the job runs on.
"""

import sqlite3
from collections.abc import Iterator
from typing import Any

import msgspec
from sqlalchemy import Connection

from packhorse.model.api.results import Columns, ResultRow, RowPlace, RowQuery
from packhorse.model.comparing import comparable, conditions
from packhorse.model.errors import InvalidRequest
from packhorse.store.history import results

_MOST_KEYS = 20
_decode_row = msgspec.json.Decoder(ResultRow).decode


class Selection:
    def __init__(self, connection: Connection, view: results.View, query: RowQuery, now: float) -> None:
        self.view, self.columns = view, results.columns(connection, view)
        self._file = sqlite3.connect("", check_same_thread=False)  # It has no name, and goes when it is closed.
        try:
            self.total = self._fill(_all_rows(connection, view, now), self.columns, query)
        except BaseException:
            self.close()
            raise

    def rows(self, offset: int, count: int) -> list[ResultRow]:
        found = self._file.execute(
            "SELECT row FROM ranks JOIN rows ON rows.rowid = id WHERE ranks.rowid > ? ORDER BY ranks.rowid LIMIT ?",
            (offset, count),
        )
        return [_decode_row(row) for (row,) in found]

    def close(self) -> None:
        self._file.close()

    def _fill(self, rows: Iterator[ResultRow], columns: Columns, query: RowQuery) -> int:
        if len(query.sort) > _MOST_KEYS:
            raise InvalidRequest(f"Results can be sorted by at most {_MOST_KEYS} columns.")
        titles = columns.readers()
        tests = [(columns.reader(each.column), each.holds) for text in query.where for each in conditions(text, titles)]
        keys = [columns.reader(name.removeprefix("-")) for name in query.sort]

        def entries() -> Iterator[list[Any]]:
            for row in rows:
                if all(holds(read(row)) for read, holds in tests):
                    yield [msgspec.json.encode(row), *[comparable(read(row)) for read in keys]]

        fields = [f"key{position}" for position in range(len(keys))]
        # In both directions, numbers come before text, and empty cells last.
        order = [
            f"{field} IS NULL, typeof({field}) = 'text', {field} {'DESC' if name.startswith('-') else 'ASC'}"
            for field, name in zip(fields, query.sort, strict=True)
        ]
        self._file.execute("PRAGMA journal_mode = OFF")
        self._file.execute(f"CREATE TABLE rows ({', '.join(['row', *fields])})")
        self._file.execute("CREATE TABLE ranks (id)")
        self._file.executemany(f"INSERT INTO rows VALUES (?{', ?' * len(fields)})", entries())
        ranking = f"INSERT INTO ranks SELECT rowid FROM rows ORDER BY {', '.join([*order, 'rowid'])} LIMIT ?"
        return self._file.execute(ranking, (query.limit or -1,)).rowcount


def _all_rows(connection: Connection, view: results.View, now: float) -> Iterator[ResultRow]:
    place: RowPlace | None = RowPlace()
    while place is not None:
        rows, place = results.rows_from(connection, view, place, now)
        yield from rows

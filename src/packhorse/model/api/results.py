"""A job's runs as the rows of a table."""

from collections.abc import Callable, Container
from operator import attrgetter
from typing import Annotated, Any

from msgspec import Meta, Struct

from packhorse.model.api.common import Cursor, Request
from packhorse.model.errors import InvalidRequest, suggestion
from packhorse.model.spec.states import TaskState
from packhorse.model.spec.values import Name, Positive

OUTCOMES = ("state", "exit_code", "node", "seconds", "cpu_seconds", "peak_memory_mb")
MAX_RESULT_KEYS = 2000


class RowPlace(Request, kw_only=True):
    """Where a page of rows begins, in the order of the job."""

    job: Cursor = 0
    task: Cursor = 0
    subtask: Cursor = 0


class RowQuery(RowPlace, kw_only=True):
    """`where` takes conditions such as `loss<0.1`, and `sort` columns, with `-` in front for the highest first.

    With those, `limit` or `size`, the head sets the rows aside as a `selection`, for any `offset` of later pages.
    """

    where: list[Name] = []
    sort: list[Name] = []
    limit: Positive | None = None
    size: Annotated[int, Meta(ge=1, le=2000)] | None = None
    """Of a page."""
    selection: Name = ""
    offset: Cursor = 0

    @property
    def selects(self) -> bool:
        return bool(self.where or self.sort or self.limit or self.size or self.selection or self.offset)


class ResultRow(Struct, gc=False):
    """The latest run of a sub-task. What is not known yet is null. Other users see no parameters and no result."""

    place: dict[str, str | int]
    """Where it stands in its job: `task`, `name` and `subtask`, and perhaps `job`, `element` and `index`."""
    parameters: dict[str, str | int]
    """A listed value is text, as it was spelled. One of a range is a number, unless zeros pad it."""
    state: TaskState
    exit_code: int | None = None
    node: str | None = None
    seconds: float | None = None
    cpu_seconds: float | None = None
    peak_memory_mb: float | None = None
    result: dict[str, Any] | None = None


Reader = Callable[[ResultRow], Any]


class Columns(Struct):
    """The keys that any row of a job has, in each of its parts."""

    place: list[str] = []
    parameters: list[str] = []
    result: list[str] = []

    def readers(self) -> dict[str, Reader]:
        """By the column's title. A key whose name is taken has that of its part in front, as in `result.seconds`."""
        found = {key: _reader("place", key) for key in self.place}
        for key in self.parameters:
            found[_free("parameter", key, {*found, *OUTCOMES})] = _reader("parameters", key)
        found |= {name: attrgetter(name) for name in OUTCOMES}
        for key in self.result:
            found[_free("result", key, found)] = _reader("result", key)
        return found

    def reader(self, title: str) -> Reader:
        if title not in (readers := self.readers()):
            advice = suggestion(title, readers) or f" The columns are {', '.join(readers)[:500]}."
            raise InvalidRequest(f"The results have no column {title!r}.{advice}")
        return readers[title]


class ResultRows(Struct):
    """In the order of the job, only the first page has `columns`. Only a selection has a `total`."""

    columns: Columns | None
    rows: list[ResultRow]
    next: RowQuery | None
    total: int | None = None


def _reader(part: str, key: str) -> Reader:
    return lambda row: (getattr(row, part) or {}).get(key)


def _free(part: str, title: str, taken: Container[str]) -> str:
    while title in taken:
        title = f"{part}.{title}"
    return title

"""A job's runs as the rows of a table."""

from msgspec import Struct

from packhorse.model.api.common import Cursor, Request
from packhorse.model.spec.states import TaskState

Value = str | int | float | None
PUBLIC_PARAMETERS = ("job", "element", "task", "name", "index")
"""Those that say only where a run stands in its job, and which other users may therefore see."""


class RowPlace(Request, kw_only=True):
    """Where a page of rows begins."""

    job: Cursor = 0
    task: Cursor = 0
    subtask: Cursor = 0


class ResultRow(Struct, gc=False):
    """The latest run of a sub-task. What is not known yet is null."""

    parameters: dict[str, Value]
    state: TaskState
    exit_code: int | None = None
    node: str | None = None
    seconds: float | None = None
    cpu_seconds: float | None = None
    peak_memory_mb: float | None = None


class ResultRows(Struct):
    """Only the first page names the `parameters` that any row of the job has."""

    parameters: list[str]
    rows: list[ResultRow]
    next: RowPlace | None

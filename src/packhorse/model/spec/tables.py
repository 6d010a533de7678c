"""Reads a table as people and spreadsheets save it, into an axis with a parameter for each column."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from itertools import islice

from packhorse.model import text
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.grid import NAME, NUMBER, as_name
from packhorse.model.spec.values import MAX_REQUEST_BYTES, MAX_SUBTASKS, Axis

_DELIMITERS = "\t;,"
_DECLARED = re.compile(r'"?sep=(.)"?\s*?[\r\n]')
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9.]+,[0-9]+(?:[eE][-+]?[0-9]+)?")
_SAMPLE_ROWS = 50

_Row = tuple[int, list[str]]
"""The number of a line, and its cells."""


def read_table(data: bytes, label: str, wanted: Collection[str] = ()) -> Axis:
    """`wanted` are the words that the command has in braces. They help to tell the header from a title above it."""
    content = _decoded(data, label)
    if declared := _DECLARED.match(content):  # Excel's own way.
        delimiter, content = declared[1], content[declared.end() - 1 :]
    else:
        delimiter = max(_DELIMITERS, key=lambda each: _fit(content, each, label, wanted))
    rows = _rows(content, delimiter, label)
    if not (sample := list(islice(rows, _SAMPLE_ROWS))):
        raise InvalidRequest(f"{label} is empty.")
    start = _header_at(sample, wanted)
    line, header = sample[start]
    columns = {at: as_name(cell) for at, cell in enumerate(header) if cell}
    if faulty := [cell for cell in header if cell and not re.fullmatch(NAME, as_name(cell))]:
        problem = "a number" if NUMBER.fullmatch(faulty[0]) else "no name"
        raise InvalidRequest(f"Line {line} of {label} should name the columns, but {faulty[0][:60]!r} is {problem}.")
    if len(header) == 1 and columns[0] not in wanted and {*re.split(r"[\s|:]+", header[0])}.intersection(wanted):
        raise InvalidRequest(
            f"Line {line} of {label} names one column, {{{columns[0]}}}. Separate them by commas, semicolons or tabs."
        )
    values: list[str] = []
    body = (row for part in (sample[start + 1 :], rows) for row in part)
    for count, (line, cells) in enumerate(body, 1):
        if count > MAX_SUBTASKS:
            raise InvalidRequest(f"{label} has more than {MAX_SUBTASKS:,} rows, which is the most for a task.")
        if problem := _fault(cells, header, max(columns), delimiter):
            raise InvalidRequest(f"Line {line} of {label} {problem}")
        values += (cells[at] for at in columns)
    if not values:
        raise InvalidRequest(f"{label} has no rows below its header, which is line {line}.")
    return Axis(tuple(columns.values()), values)


def _decoded(data: bytes, label: str) -> str:
    if len(data) > MAX_REQUEST_BYTES:
        raise InvalidRequest(f"{label} is larger than the limit of {MAX_REQUEST_BYTES // 2**20} MiB.")
    if data.startswith(_WORKBOOKS):
        raise InvalidRequest(f"{label} is a workbook or an archive. Save the sheet as CSV UTF-8.")
    try:
        content = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"Line {line} of {label} is not {error.encoding.upper()}. Save it as CSV UTF-8.") from None
    if "\0" in content:
        raise InvalidRequest(f"{label} holds a NUL byte, so it is not a table of text.")
    return text.pinned(content.replace("\ufeff", "").rstrip("\x1a"))


def _rows(content: str, delimiter: str, label: str) -> Iterator[_Row]:
    """Those that are not empty."""
    reader = csv.reader(io.StringIO(content, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InvalidRequest(f"Line {line} of {label} has a stray quote or too long a cell: {error}.") from None


def _fit(content: str, delimiter: str, label: str, wanted: Collection[str]) -> tuple[bool, int, int, bool]:
    """How well the delimiter explains the first rows. If none splits them, it is the comma."""
    sample: list[_Row] = []
    try:
        sample.extend(islice(_rows(content[: 2**20], delimiter, label), _SAMPLE_ROWS))
    except InvalidRequest:  # The rows before the fault still count, so that the real reading can name it.
        if not sample:
            return False, 0, 0, delimiter == ","
    if not sample:
        return False, 0, 0, delimiter == ","
    header = sample[start := _header_at(sample, wanted)][1]
    alike = sum(len(cells) == len(header) for _, cells in sample[start:]) if len(header) > 1 else 0
    return any(as_name(cell) in wanted for cell in header), alike, len(header), delimiter == ","


def _header_at(sample: list[_Row], wanted: Collection[str]) -> int:
    """The row that has most of the wanted names. Without any, it is the first that is more than one cell of title."""
    named = [len({*map(as_name, cells)}.intersection(wanted)) for _, cells in sample]
    if any(named):
        return named.index(max(named))
    rows = [(at, cells) for at, (_, cells) in enumerate(sample) if not cells[0].startswith("#")]
    first = rows[0][0] if rows else 0
    start = next((at for at, cells in rows if sum(map(bool, cells)) > 1), first)
    # One column beside row numbers has a header of one name.
    is_numbered = start > first and sample[start][1][0].isdigit() and not sample[start - 1][1][0]
    return start - 1 if is_numbered else start


def _fault(cells: list[str], header: list[str], last_column: int, delimiter: str) -> str:
    if len(cells) <= last_column:
        return f"has {text.plural(len(cells), 'cell')}, and the header has {last_column + 1}."
    if cells == header:
        return "repeats the header."
    for at, cell in enumerate(cells):
        if at >= len(header) or not header[at]:
            if cell and not (at == 0 and cell.isdigit()):  # pandas and R number the rows, under no name.
                return (
                    f"has {cell[:60]!r} in column {at + 1}, which has no name. A cell with {delimiter!r} needs quotes."
                )
        elif delimiter != "," and "," in cell and _DECIMAL_COMMA.fullmatch(cell):
            return f"has {cell[:60]}, which may have a decimal comma. Use a point, or separate the cells by commas."
    return ""

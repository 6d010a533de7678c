"""The tables of the accounting commands: `--format=JobID,State%20`, in columns or with a `|` between the values."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from packhorse.slurm.columns import printable
from packhorse.slurm.options import Arguments, Failure


class Field(NamedTuple):
    name: str
    width: int
    """Below 0, the text is set to the left."""
    get: Callable[[Any], object]
    """None is printed as nothing."""
    title: str = ""
    """If that is not its name."""


def blank(spelled: str) -> list[Field]:
    """Fields of Slurm that never have a value here, as `Name:WIDTH`."""
    return [Field(name, int(width), lambda _: None) for name, width in re.findall(r"(\w+):(-?\d+)", spelled)]


def chosen(text: str, fields: Sequence[Field]) -> list[Field]:
    """A name may be cut short, and then means the first field that begins so."""
    columns = []
    for item in filter(None, re.split(r"[,\s]+", text)):
        found = re.fullmatch(r"([^%]+)(?:%(-?[0-9]{1,4})?)?", item)
        name = found[1].lower() if found else item
        exact = [field for field in fields if name in ("all", field.name.lower())]
        matching = exact or [field for field in fields if field.name.lower().startswith(name)][:1]
        if not (found and matching):
            raise Failure(f'Invalid field requested: "{item}"')
        columns += [field._replace(width=int(found[2])) if found[2] else field for field in matching]
    return columns


def print_names(fields: Sequence[Field]) -> None:
    names = sorted((field.name for field in fields), key=str.lower)
    for first in range(0, len(names), 4):
        print("".join(name.ljust(20) for name in names[first : first + 4]))


def print_rows(columns: Sequence[Field], rows: Iterable[Any], arguments: Arguments) -> None:
    for line in _lines(columns, rows, arguments):
        print(line)


def _lines(columns: Sequence[Field], rows: Iterable[Any], arguments: Arguments) -> Iterator[str]:
    style, delimiter = arguments.last_of("parsable", "parsable2"), arguments.values.get("delimiter", "|")

    def line(texts: Iterable[str]) -> str:
        if style:
            return delimiter.join(texts) + (delimiter if style == "parsable" else "")
        return "".join(_cell(text, column.width) for text, column in zip(texts, columns, strict=True))

    if "noheader" not in arguments.values:
        yield line((column.title or column.name)[: None if style else abs(column.width)] for column in columns)
        if not style:
            yield line("-" * abs(column.width) for column in columns)
    for row in rows:
        values = (column.get(row) for column in columns)
        yield line("" if value is None else printable(str(value)) for value in values)


def _cell(text: str, width: int) -> str:
    if 0 < abs(width) < len(text):
        text = text[: abs(width) - 1] + "+"
    return (text.ljust(-width) if width < 0 else text.rjust(width)) + " "

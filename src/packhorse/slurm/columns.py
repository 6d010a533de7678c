"""The formats of `squeue` and `sinfo`: `-o '%.8i %j'` and `-O JobID:8,Name`."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from packhorse.slurm.options import Arguments, Failure, unsupported

_LEAST_FITTED_WIDTH = 9


class Field(NamedTuple):
    letter: str
    """Empty if only `-O` has it."""
    name: str
    header: str
    get: Callable[[Any], object]
    summary: bool = False
    """Whether it describes a group of nodes as a whole, rather than telling one group from another."""
    aliases: tuple[str, ...] = ()


def constant(letter: str, name: str, header: str, value: object) -> Field:
    return Field(letter, name, header, lambda row: value)


class Column(NamedTuple):
    field: Field
    width: int | None
    """0 takes what each value needs, and None what the widest does."""
    right: bool
    suffix: str


_NOTHING = Field("", "", "", lambda row: "", summary=True)


def chosen(arguments: Arguments, fields: Sequence[Field], default: str) -> list[Column]:
    if arguments.last_of("format", "Format") != "Format":
        return parse(arguments.values.get("format", default), fields)
    if arguments.values["Format"].lower() == "all":
        return parse("%all", fields)
    named = {name.lower(): field for field in fields for name in (field.name, *field.aliases)}
    items = re.findall(r"(?s)\s*([^:,]+)(?:(:)(\.?)([0-9]{0,4})([^,]*))?", arguments.values["Format"])
    _refuse([name for name, *_ in items if name.lower() not in named])
    return [
        Column(named[name.lower()], int(width or 0) if colon else 20, bool(dot), suffix)
        for name, colon, dot, width, suffix in items
    ]


def parse(text: str, fields: Sequence[Field]) -> list[Column]:
    if text == "%all":
        text = "|".join(f"%{field.letter}" for field in fields if field.letter)
    prefix, *pieces = re.split(r"%(\.?)(#|[0-9]{0,4})(.?)", text)
    lettered = _lettered([letter for letter in pieces[2::4] if letter != "%"], fields)
    columns = [Column(_NOTHING, 0, False, prefix)]
    for dot, width, letter, suffix in zip(*[iter(pieces)] * 4, strict=True):
        if letter == "%":
            columns.append(Column(_NOTHING, 0, False, f"%{suffix}"))
        else:
            columns.append(Column(lettered[letter], None if width == "#" else int(width or 0), bool(dot), suffix))
    return columns


def sort(rows: list[Any], keys: str, fields: Sequence[Field]) -> None:
    """By `--sort`'s letters, each of which may have a minus."""
    for sign, letter in reversed(re.findall(r"([+-]?)([^,+-])", keys)):
        get = _lettered([letter], fields)[letter].get
        rows[:] = sorted(rows, key=lambda row: natural(str(get(row))), reverse=sign == "-")


def natural(text: str) -> tuple[int, list[int | str]]:
    """Puts n2 before n10, and 59:00 before 1:00:00."""
    parts = re.split("([0-9]{1,18})", text)
    is_duration = re.fullmatch(r"[0-9-]+:[0-9:]+", text)
    return len(parts) if is_duration else 99, [int(part) if odd % 2 else part for odd, part in enumerate(parts)]


def render(columns: Sequence[Column], rows: Sequence[Any], *, header: bool) -> list[str]:
    cells = [[printable(str(column.field.get(row))) for column in columns] for row in rows]
    widths = [
        max([_LEAST_FITTED_WIDTH, *(len(line[at]) for line in cells)]) if column.width is None else column.width
        for at, column in enumerate(columns)
    ]
    headers = [[column.field.header for column in columns]] if header else []
    return ["".join(map(_cell, columns, widths, line)) for line in (*headers, *cells)]


def printable(text: str) -> str:
    """Names and reasons are other people's text, and must not break a line or steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def _cell(column: Column, width: int, text: str) -> str:
    if width:
        text = text[:width].rjust(width) if column.right else text[:width].ljust(width)
    return text + column.suffix


def _lettered(letters: list[str], fields: Sequence[Field]) -> dict[str, Field]:
    for letter in letters:
        if not letter.isalpha():
            raise Failure(f"Invalid format specification: %{letter}")
    known = {field.letter: field for field in fields}
    _refuse([f"%{letter}" for letter in letters if letter not in known])
    return known


def _refuse(names: list[str]) -> None:
    if len(names) > 1:
        raise Failure(f"The fields {', '.join(names)} are not supported by Packhorse.")
    if names:
        raise unsupported(f"The field {names[0]}")

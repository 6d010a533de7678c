"""Slurm's node lists, such as `n[1-3,07],login`. Their order matters, so neither direction sorts or drops a repeat."""

import re
from collections.abc import Iterable
from itertools import groupby, product
from math import prod

MAX_HOSTS = 100_000

_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})")
_ITEM = re.compile(r"(?:[^\s,\[\]]|\[[0-9,-]+\])+")


def natural_order(name: str) -> tuple[str, int, str]:
    """A key that puts n2 before n10."""
    found = _NUMBERED.fullmatch(name)
    return (found[1], int(found[2]), name) if found else (name, -1, name)


def fold(names: Iterable[str]) -> str:
    parts = (found.groups() if (found := _NUMBERED.fullmatch(name)) else (name, "") for name in names)
    items = []
    for (prefix, numbered), run in groupby(parts, lambda part: (part[0], bool(part[1]))):
        numbers = [number for _, number in run]
        if numbered and len(numbers) > 1:
            items.append(f"{prefix}[{_fold_numbers(numbers)}]")
        else:
            items += (prefix + number for number in numbers)
    return ",".join(items)


def expand(text: str) -> list[str]:
    """Raises ValueError with the cause."""
    if _ITEM.sub("", text).replace(",", "").strip():
        raise ValueError("its brackets must hold numbers and ranges, as in n[1-3,7]")
    names: list[str] = []
    for item in _ITEM.findall(text):
        pieces = re.split(r"[\[\]]", item)
        choices = [_expand_numbers(piece) if position % 2 else [piece] for position, piece in enumerate(pieces)]
        _check_size(len(names) + prod(map(len, choices)))
        names += map("".join, product(*choices))
    return names


def fold_counts(counts: Iterable[int]) -> str:
    """A number for each node of a list, as in `2(x3),1`."""
    runs = ((count, len(list(run))) for count, run in groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)


def _fold_numbers(numbers: list[str]) -> str:
    spans: list[list[str]] = []
    for number in numbers:
        if spans and number == str(int(spans[-1][-1]) + 1).zfill(len(spans[-1][0])):
            spans[-1][1:] = [number]
        else:
            spans.append([number])
    return ",".join(map("-".join, spans))


def _expand_numbers(text: str) -> list[str]:
    numbers: list[str] = []
    for span in text.split(","):
        found = re.fullmatch("([0-9]{1,18})(?:-([0-9]{1,18}))?", span)
        if found is None or (first := int(found[1])) > (last := int(found[2] or found[1])):
            raise ValueError(f"{span[:40]!r} is not a number or a rising range")
        _check_size(len(numbers) + last - first + 1)
        numbers += (str(number).zfill(len(found[1])) for number in range(first, last + 1))
    return numbers


def _check_size(count: int) -> None:
    if count > MAX_HOSTS:
        raise ValueError(f"it names more than {MAX_HOSTS:,} nodes")

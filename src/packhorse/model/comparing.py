"""How the cells of a table of results compare, for `--where` and `--sort`. Text that spells a number is that number."""

import operator
import re
import shlex
from collections.abc import Callable, Container
from typing import Any

import msgspec

from packhorse.model.errors import InvalidRequest, suggestion
from packhorse.model.spec.grid import NUMBER
from packhorse.model.spec.states import TaskState

_CONDITION = re.compile(r"([^<>=!]+)(<=|>=|!=|==?|<|>)(.*)", re.DOTALL)
_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_WHOLE = re.compile(r"[-+]?[0-9]{1,18}")
_LONG_WHOLE = re.compile(r"[-+]?[0-9]+")
_RANGE = re.compile(r"(-?[0-9]{1,18})-(-?[0-9]{1,18})(?::([1-9][0-9]{0,17}))?")
_QUOTED = re.compile(r"""(['"])(.*)\1""", re.DOTALL)
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+")
_MEASURES = ("exit_code", "seconds", "cpu_seconds", "peak_memory_mb")


def comparable(cell: Any) -> int | float | str | None:
    if cell is None or isinstance(cell, float):
        return cell
    if type(cell) is int and abs(cell) < 10**18:
        return cell
    text = str(cell) if isinstance(cell, str) else msgspec.json.encode(cell).decode()
    if not NUMBER.fullmatch(text):
        return text or None
    return int(text) if _WHOLE.fullmatch(text) else float(text)


class Condition:
    """As `loss<0.1`, `seed=1,5-9` or `state!=Finished`. Nothing after the sign stands for an empty cell."""

    def __init__(self, text: str) -> None:
        if not (found := _CONDITION.fullmatch(text)):
            raise InvalidRequest(
                f"{text[:200]!r} is not a condition. Expected a column, one of = != < <= > >=, and a value. "
                "In a shell, put it in quotes."
            )
        self.column, self._sign, value = (part.strip() for part in found.groups())
        value = value.title() if self.column == "state" else value
        quoted = _QUOTED.fullmatch(value)
        listed = [each.strip() for each in value.split(",")]
        self._bound = comparable(quoted[2] if quoted else value)
        self._choices = {_identity(each) for each in (value, *listed)} | ({_identity(quoted[2])} if quoted else set())
        spans = filter(None, map(_RANGE.fullmatch, listed))
        self._ranges = [range(int(span[1]), int(span[2]) + 1, int(span[3] or 1)) for span in spans]
        self._check(text, value, [quoted[2]] if quoted else listed)

    def _check(self, text: str, value: str, listed: list[str]) -> None:
        """Refuse a slip that would otherwise just find no rows."""
        if self._sign in _ORDERS and self._bound is None:
            raise InvalidRequest(f"The condition {text!r} lacks a value.")
        if value.startswith(("<", ">")) and NUMBER.fullmatch(value[1:].strip()):
            raise InvalidRequest(f"The sign in {text!r} is not one of = != < <= > >=.")
        wants_number = self.column in _MEASURES or _DECIMAL_COMMA.fullmatch(value)
        if self._sign in _ORDERS and isinstance(self._bound, str) and wants_number:
            raise InvalidRequest(f"The condition {text!r} needs one plain number, such as 0.5.")
        states = [state.value for state in TaskState]
        if self.column == "state" and (unknown := [each for each in listed if each not in states]):
            advice = suggestion(unknown[0], states) or f" The states are {', '.join(states)}."
            raise InvalidRequest(f"There is no state {unknown[0]!r}.{advice}")

    def holds(self, cell: Any) -> bool:
        if self._sign not in _ORDERS:
            return self._is_chosen(_identity(cell)) != (self._sign == "!=")
        value = comparable(cell)
        alike = value is not None and isinstance(value, str) == isinstance(self._bound, str)
        return alike and _ORDERS[self._sign](value, self._bound)

    def _is_chosen(self, value: int | float | str | None) -> bool:
        if value in self._choices:
            return True
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        return isinstance(value, int) and any(value in each for each in self._ranges)


def conditions(text: str, columns: Container[str]) -> list[Condition]:
    """One, or several as a run is named in messages and tags: `rate=0.01 label='a b'`."""
    try:
        words = shlex.split(text)
    except ValueError:
        words = []
    several = words[1:] and all((found := _CONDITION.fullmatch(word)) and found[1] in columns for word in words)
    return [Condition(each) for each in (words if several else [text])]


def _identity(cell: Any) -> int | float | str | None:
    """A float would take two long ids or seeds for the same."""
    value = comparable(cell)
    return str(cell) if isinstance(value, float) and _LONG_WHOLE.fullmatch(str(cell)) else value

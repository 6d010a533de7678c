"""How the cells of a table of results compare, for `--where` and `--sort`. Text that spells a number is that number."""

import operator
import re
from collections.abc import Callable
from typing import Any

import msgspec

from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.grid import NUMBER

_CONDITION = re.compile(r"([^<>=!]+)(<=|>=|!=|==?|<|>)(.*)", re.DOTALL)
_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_WHOLE = re.compile(r"[-+]?[0-9]{1,18}")
_LONG_WHOLE = re.compile(r"[-+]?[0-9]+")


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
    """As `loss<0.1`, `seed=1,2` or `state!=Finished`. Nothing after the sign stands for an empty cell."""

    def __init__(self, text: str) -> None:
        if not (found := _CONDITION.fullmatch(text)):
            raise InvalidRequest(
                f"{text[:200]!r} is not a condition. Expected a column, one of = != < <= > >=, and a value. "
                "In a shell, put it in quotes."
            )
        self.column, self._sign, value = (part.strip() for part in found.groups())
        value = value.title() if self.column == "state" else value
        self._bound = comparable(value)
        self._choices = {_identity(each.strip()) for each in (value, *value.split(","))}
        if self._sign in _ORDERS and self._bound is None:
            raise InvalidRequest(f"The condition {text!r} lacks a value.")

    def holds(self, cell: Any) -> bool:
        if self._sign not in _ORDERS:
            return (_identity(cell) in self._choices) != (self._sign == "!=")
        value = comparable(cell)
        alike = value is not None and isinstance(value, str) == isinstance(self._bound, str)
        return alike and _ORDERS[self._sign](value, self._bound)


def _identity(cell: Any) -> int | float | str | None:
    """A float would take two long ids or seeds for the same."""
    value = comparable(cell)
    return str(cell) if isinstance(value, float) and _LONG_WHOLE.fullmatch(str(cell)) else value

"""What a list is asked for: its `$filter`, its order, and one of two ways of paging."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from packhorse.hpcpack.rest import values
from packhorse.hpcpack.rest.replies import Rows
from packhorse.model.api import PAGE_SIZE
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec import grammar
from packhorse.model.spec.grammar import Grammar
from packhorse.model.spec.properties import parse_value

DEFAULT_ROWS = 10

# A value may hold " and ", so the word ends one only where another condition follows.
_AND = re.compile(r"(?<=\s)and\s+(?=\w+\s+eq(?:\s|$))", re.IGNORECASE)
_CONDITION = re.compile(r"(\w+)\s+eq(?:\s(.*))?", re.IGNORECASE | re.DOTALL)
_TOKEN = re.compile(r"([0-9]{1,15})-([0-9]{1,15})-([0-9]{1,9})")


def several(each: Grammar) -> Grammar:
    return Grammar(f"{each.form}, or a list of them", lambda text: [each.parse(item) for item in values.listed(text)])


SINCE = Grammar(values.TIME.form, lambda text: max(0, values.TIME.parse(text).timestamp()))


def parse_filter(text: str, grammars: Mapping[str, Grammar]) -> dict[str, Any]:
    """The value of each condition, by its name in `grammars`. One with an empty value is left out."""
    if not text.strip():
        return {}
    conditions = {}
    for part in _AND.split(text):
        if not (found := _CONDITION.fullmatch(part.strip())):
            raise InvalidRequest(
                f"$filter cannot be {text[:200]!r}. Expected NAME eq VALUE, with `and` between several."
            )
        if (name := values.spellings(grammars).get(found[1].lower())) is None:
            raise InvalidRequest(f"There is no filter {found[1][:100]!r} here. Expected {' or '.join(grammars)}.")
        if name in conditions:
            raise InvalidRequest(f"$filter has {name} twice.")
        if value := (found[2] or "").strip():
            quoted = len(value) > 1 and value[0] == value[-1] == "'"
            conditions[name] = parse_value(name, grammars[name], value[1:-1] if quoted else value)
    return conditions


class Paging(Struct, frozen=True):
    """A token says how many rows have been read, and the ids of the last.

    In the order of ids the next page starts from those, so rows that come and go meanwhile shift nothing.
    """

    limit: int
    ascending: bool | None
    counted: bool
    """The client pages by `startRow`."""
    offset: int = 0
    last: tuple[int, int] = (0, 0)

    @classmethod
    def asked(cls, query: Mapping[str, str]) -> "Paging":
        limit, ascending = min(_number(query, "rowsPerRead", DEFAULT_ROWS, 1), PAGE_SIZE), switch(query, "asc")
        if query.get("startrow"):
            return cls(limit, ascending, True, _number(query, "startRow", 0, 0))
        if not query.get("queryid"):
            return cls(limit, ascending, False)
        if not (token := _TOKEN.fullmatch(query["queryid"].strip())):
            raise InvalidRequest("queryId must be the header x-ms-continuation-QueryId of the previous page.")
        return cls(limit, ascending, False, int(token[1]), (int(token[2]), int(token[3])))

    def page(self, rows: list[dict[str, str]], more: bool, total: int | None, last: tuple[int, int] = (0, 0)) -> Rows:
        if self.counted:
            return Rows(rows, {"x-ms-row-count": str(total)})
        read = self.offset + len(rows)
        onward = {"QueryId": f"{read}-{last[0]}-{last[1]}", "CurrentObjectNumber": str(read)} if more else {}
        return Rows(rows, {f"x-ms-continuation-{name}": value for name, value in onward.items()})


def switch(query: Mapping[str, str], name: str) -> bool | None:
    """The names in `query` are in lower case."""
    text = query.get(name.lower())
    return parse_value(name, grammar.BOOLEAN, text) if text else None


def chosen(query: Mapping[str, str], known: Mapping[str, str], noun: str, default: Sequence[str] = ()) -> list[str]:
    """The properties to show. Unless the client or `default` names some, that is all of them."""
    typed = values.listed(query.get("properties", ""))
    return [values.canonical(name, known, f"{noun} property") for name in typed] or list(default or known.values())


def _number(query: Mapping[str, str], name: str, default: int, least: int) -> int:
    text = query.get(name.lower())
    number: int = parse_value(name, grammar.INTEGER, text) if text else default
    if not least <= number <= 2**48:
        raise InvalidRequest(f"{name} must be from {least} to {2**48}.")
    return number

"""Single values as the REST API spells them. Every value is text, and every time is in UTC."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime

from packhorse.model.errors import InvalidRequest, suggestion
from packhorse.model.spec.grammar import Grammar

TIME_FORMAT = "M/d/yyyy h:mm:ss tt"
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def _parse_time(text: str) -> datetime:
    text = " ".join(text.split())
    for clock in _CLOCKS:
        with suppress(ValueError):
            return datetime.strptime(text, "%m/%d/%Y" + clock).replace(tzinfo=UTC)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _show_time(moment: datetime) -> str:
    at = moment.astimezone(UTC)
    return f"{at.month}/{at.day}/{at.year} {at.hour % 12 or 12}:{at:%M:%S} {'AM' if at.hour < 12 else 'PM'}"


TIME = Grammar("month/day/year hour:minute:second or YYYY-MM-DD, in UTC", _parse_time, _show_time)


def show(value: object) -> str:
    if isinstance(value, datetime):
        return _show_time(value)
    return "" if value is None else str(value)


def listed(text: str) -> list[str]:
    """Clients join lists with commas or with semicolons."""
    return list(dict.fromkeys(item for part in text.replace(";", ",").split(",") if (item := part.strip())))


def spellings(names: Iterable[str]) -> dict[str, str]:
    return {name.lower(): name for name in names}


def canonical(name: str, known: Mapping[str, str], what: str) -> str:
    """`name` as replies spell it. `known` comes from `spellings`."""
    if found := known.get(name.strip().lower()):
        return found
    raise InvalidRequest(f"There is no {what} {name[:100]!r}.{suggestion(name, known.values())}")

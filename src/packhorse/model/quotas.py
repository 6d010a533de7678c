"""Caps on what all the jobs of a user or a project may hold and use together."""

from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.values import INT32_MAX, Names

USER, PROJECT = "user:", "project:"
EACH = "*"
"""In the place of a name, the default for each user or project. Among members, everybody."""
UNLIMITED = -1
"""Unlike a cap that is not set, it overrides the default."""
_LONGEST_NAME = 500

Limit = Annotated[int, Meta(ge=UNLIMITED, le=INT32_MAX)]
Hours = Annotated[float, Meta(ge=UNLIMITED, le=INT32_MAX)]


class Period(StrEnum):
    """Of the calendar, in UTC. A week begins on Monday."""

    DAY = "day"
    WEEK = "week"
    MONTH = "month"

    def around(self, time: float) -> tuple[datetime, datetime]:
        """The start and the end of the one that `time` is in."""
        start = datetime.fromtimestamp(time, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        if self is Period.DAY:
            return start, start + timedelta(days=1)
        if self is Period.WEEK:
            start -= timedelta(days=start.weekday())
            return start, start + timedelta(days=7)
        start = start.replace(day=1)
        return start, (start + timedelta(days=31)).replace(day=1)


class Quota(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What is not set is taken from `user:*` or `project:*`, and -1 is no limit."""

    cores: Limit | None = None
    gpus: Limit | None = None
    memory_mb: Limit | None = None
    jobs: Limit | None = None
    core_hours: Hours | None = None
    period: Period | None = None
    """After which core-hours are counted anew. A month if not set."""
    members: Names | None = None
    """The accounts whose jobs may name the project."""


def checked_subject(text: str) -> str:
    """Whose a quota is, as it is stored. Projects that differ only in letter case are one."""
    kind, colon, name = text.partition(":")
    prefix = kind.lower() + colon
    if prefix not in (USER, PROJECT) or not name:
        raise InvalidRequest(f"{text[:60]!r} is not user:NAME or project:NAME. The name * stands for each.")
    if len(name) > _LONGEST_NAME or not name.isprintable():
        raise InvalidRequest(f"The name in a quota must be printable, and at most {_LONGEST_NAME} characters long.")
    return prefix + (name.lower() if prefix == PROJECT else name)


def default_for(subject: str) -> str:
    return (USER if subject.startswith(USER) else PROJECT) + EACH

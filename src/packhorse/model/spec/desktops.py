"""Graphical sessions, and the variables by which a task asks to run in one."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.values import Name

CREATE_CONSOLE = "HPC_CREATECONSOLE"
SESSION_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "XDG_RUNTIME_DIR")
"""The variables that lead a program to a graphical session."""


class Seat(StrEnum):
    CONSOLE = "console"
    REMOTE = "remote"


class Desktop(Struct, frozen=True, array_like=True):
    """A graphical session that a task of `user` could be attached to."""

    seat: Seat
    user: Name


class Session(Struct, frozen=True, kw_only=True):
    seat: Seat
    user: Name
    id: Name = ""
    """As loginctl knows it. A created console has none."""
    display: Name = ""
    """The X display, where logind has been told it."""
    created: bool = False
    """Whether it was made for HPC_CREATECONSOLE."""


class NodeSessions(Struct):
    node: str
    sessions: list[Session] | None
    """None if the node did not answer."""


class Wish(Struct, frozen=True):
    seat: Seat
    insists: bool
    creates: bool = False


_ATTACH = {"HPC_ATTACHTOCONSOLE": Seat.CONSOLE, "HPC_ATTACHTOSESSION": Seat.REMOTE}
_NAMES = (CREATE_CONSOLE, *_ATTACH)


def wishes(*levels: Mapping[str, str | None]) -> tuple[Wish, ...]:
    """What the variables ask for, from the lowest level to the highest. The first wish that can be met is."""
    if not any(levels) or all(level.keys().isdisjoint(_NAMES) for level in levels):
        return ()
    values = {name: (level[name] or "").strip().upper() for level in levels for name in _NAMES if name in level}
    if values.get(CREATE_CONSOLE) == "TRUE":
        return (Wish(Seat.CONSOLE, insists=True, creates=True),)
    return tuple(
        Wish(seat, values[name] == "TRUE") for name, seat in _ATTACH.items() if values.get(name) in ("TRUE", "TRY")
    )


def check_wishes(variables: Mapping[str, str | None]) -> None:
    for name in _NAMES:
        allowed = ("TRUE", "FALSE") if name == CREATE_CONSOLE else ("TRUE", "TRY", "FALSE")
        if (value := (variables.get(name) or "").strip()) and value.upper() not in allowed:
            raise InvalidRequest(
                f"{name} cannot be {value[:40]!r}. Expected {', '.join(allowed[:-1])} or FALSE.", field="env"
            )

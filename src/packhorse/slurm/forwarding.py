"""How `--x11` and its variables ask for X11 forwarding."""

import os
from typing import TYPE_CHECKING

from packhorse.model.protocol.x11 import DISPLAY_VARIABLES
from packhorse.model.spec.states import Forwarding
from packhorse.slurm.options import Arguments, Failure

if TYPE_CHECKING:
    from packhorse.client.x11.display import Display

CHOICE_VARIABLE, DISPLAY_VARIABLE = "SLURM_SPANK_X11", "SPANK_X11"
UNSET = dict.fromkeys((*DISPLAY_VARIABLES, CHOICE_VARIABLE, DISPLAY_VARIABLE))
"""The variables that speak of the submitter's machine, and would be wrong on a node."""

_YES, _NO = ("", "1", "yes"), ("0", "no")


def choice(arguments: Arguments, default: Forwarding) -> Forwarding | None:
    value = arguments.values.get("x11", "" if os.environ.get(DISPLAY_VARIABLE) else "no").lower()
    if value in (*_YES, *_NO):
        return default if value in _YES else None
    if value not in list(Forwarding):
        raise Failure("Invalid --x11 specification: expected batch, first, last or all", 255)
    return Forwarding(value)


def display() -> "Display":
    from packhorse.client.x11.display import Display

    named = os.environ.get(DISPLAY_VARIABLE)
    return Display.from_xauth_name(named) if named else Display.from_environment()

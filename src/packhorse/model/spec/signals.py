"""Signals as users name them. The numbers are Linux's, whatever system the client runs on."""

import re
from enum import StrEnum
from typing import Annotated

from msgspec import Meta

from packhorse.model.spec.grammar import Grammar
from packhorse.model.spec.values import Value

_NAMES = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN TTOU URG "
    "XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)
NUMBERS = {name: number for number, name in enumerate(_NAMES.split(), 1)}
_HIGHEST, _LONGEST_NOTICE = 64, 65_535
SignalNumber = Annotated[int, Meta(ge=1, le=_HIGHEST)]
PASSED_ON = tuple(NUMBERS[name] for name in ("USR1", "USR2", "ALRM", "QUIT"))
"""`srun` sends these on to its step."""


class Reach(StrEnum):
    """Which of a job's processes get a signal."""

    ALL = "All"
    COMMAND = "Command"  # The first process of each run, such as a batch script's shell.
    STEPS = "Steps"  # Every process of its steps, and no other.


class WarningSignal(Value, frozen=True):
    """A signal that tells a job to save its state, so many seconds before its run time is over."""

    signal: SignalNumber
    seconds: Annotated[int, Meta(ge=0, le=_LONGEST_NOTICE)] = 60
    reach: Reach = Reach.ALL


def parse_signal(text: str) -> int:
    name = text.strip().upper()
    number = int(name) if re.fullmatch("[0-9]{1,2}", name) else NUMBERS.get(name.removeprefix("SIG"), 0)
    if not 1 <= number <= _HIGHEST:
        raise ValueError(f"there is no signal {text[:40]!r}")
    return number


def show_signal(number: int) -> str:
    return next((name for name, each in NUMBERS.items() if each == number), str(number))


def _parse_warning(text: str) -> WarningSignal | None:
    if not text.strip():
        return None
    found = re.fullmatch(r"(?:(all|command|steps):)?(\w+)(?:@([0-9]{1,9}))?", text.strip(), re.IGNORECASE)
    if found is None:
        raise ValueError
    if (seconds := int(found[3] or 60)) > _LONGEST_NOTICE:
        raise ValueError(f"it can come at most {_LONGEST_NOTICE:,} seconds before the end")
    return WarningSignal(parse_signal(found[2]), seconds, Reach((found[1] or Reach.ALL).title()))


def _show_warning(warning: WarningSignal) -> str:
    return f"{warning.reach}:{show_signal(warning.signal)}@{warning.seconds}".removeprefix(f"{Reach.ALL}:")


SIGNAL = Grammar("a name such as USR1, or a number", parse_signal, show_signal)
WARNING = Grammar("[Command:|Steps:]SIGNAL[@SECONDS], such as USR1@60", _parse_warning, _show_warning)

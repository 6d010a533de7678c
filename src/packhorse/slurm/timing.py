"""The options that say when a new job may start, and how it is told of its end."""

import re
from typing import Any

from msgspec.structs import replace

from packhorse.model.spec.signals import WARNING, Reach, WarningSignal
from packhorse.model.spec.specs import JobSpec

_DEFAULT_NICE, _MOST_NICE = 100, 2**31 - 3
_NORMAL_PRIORITY = JobSpec().priority


def parse_warning(command: str, text: str) -> WarningSignal:
    """`R:` lets a job overlap a kind of reservation that Packhorse does not have, so it changes nothing."""
    has_script = command == "sbatch"
    letters, _, rest = text.upper().rpartition(":")
    if not re.fullmatch("[BR]*" if has_script else "R?", letters) or not (warning := WARNING.parse(rest)):
        raise ValueError(f"expected {'[B:]' if has_script else ''}SIGNAL[@SECONDS]")
    assert isinstance(warning, WarningSignal)
    return replace(warning, reach=Reach.COMMAND if "B" in letters else Reach.STEPS)


def parse_yes(text: str) -> bool:
    if text.lower() not in ("yes", "no"):
        raise ValueError("expected yes or no")
    return text.lower() == "yes"


def parse_nice(text: str) -> dict[str, Any]:
    """The fields of the job. To go before others is to have a higher priority, which a template can forbid."""
    if not re.fullmatch("([+-]?[0-9]{1,10})?", text) or abs(nice := int(text or _DEFAULT_NICE)) > _MOST_NICE:
        raise ValueError(f"expected a whole number of at most {_MOST_NICE}")
    return {"nice": nice} if nice >= 0 else {"nice": 0, "priority": _NORMAL_PRIORITY + min(-nice, _NORMAL_PRIORITY)}

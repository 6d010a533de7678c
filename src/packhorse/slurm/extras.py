"""The values of the options for GPUs, licences, priority and mail."""

import re
from collections.abc import Iterator
from typing import Any

from packhorse.model.claims import parse_amount
from packhorse.model.spec import grammar
from packhorse.model.spec.specs import JobSpec
from packhorse.model.spec.states import Occasion
from packhorse.slurm.options import unsupported

LABELS = ("wckey", "extra", "mcs-label")
"""The options that become custom properties of the same names."""

SHARD = "shard"

_HIGHEST_PRIORITY = 4000
_GPUS = re.compile(r"(?:([^:,]+):)?([0-9]{1,9})")
_GRES = re.compile(r"(?:gres[:/])?([^:]+)(?::(.+))?")
_OCCASIONS = {
    "FAIL": Occasion.FAILURE,
    "REQUEUE": Occasion.REQUEUE,
    "INVALID_DEPEND": Occasion.INVALID_DEPENDENCY,
    "TIME_LIMIT": Occasion.TIME_LIMIT,
    "TIME_LIMIT_90": Occasion.TIME_LIMIT_90,
    "TIME_LIMIT_80": Occasion.TIME_LIMIT_80,
    "TIME_LIMIT_50": Occasion.TIME_LIMIT_50,
    "ARRAY_TASKS": Occasion.EACH_ELEMENT,
}
_ALL_MAIL = ("BEGIN", "END", "FAIL", "REQUEUE", "INVALID_DEPEND")
_MAIL_TYPES = ("NONE", "ALL", "BEGIN", "END", *_OCCASIONS, "STAGE_OUT")
"""The last never comes about, since there are no burst buffers."""


def parse_gpus(text: str) -> list[tuple[str, int]]:
    """Each item's type, which may be empty, and its count."""
    items = [_GPUS.fullmatch(item) for item in text.split(",")]
    if not all(items):
        raise ValueError("expected a number of GPUs, or TYPE:NUMBER")
    return [((found[1] or "").lower(), int(found[2])) for found in items if found]


def parse_gres(text: str) -> list[tuple[str, int]]:
    """The GPUs on each node."""
    return _devices("gpu", text)


def parse_shards(text: str) -> list[tuple[str, int]]:
    return _devices(SHARD, text)


def parse_consumables(text: str) -> dict[str, int]:
    """The generic resources that are no GPUs."""
    amounts: dict[str, int] = {}
    for name, rest in _generic_resources(text):
        if name not in ("gpu", SHARD):
            if ":" in rest:
                raise unsupported(f"A type of the generic resource {name}")
            amounts[name.lower()] = amounts.get(name.lower(), 0) + parse_amount(rest)
    return amounts


def _devices(kind: str, text: str) -> list[tuple[str, int]]:
    asked = (rest for name, rest in _generic_resources(text) if name == kind)
    counted = (rest if ":" in rest or rest.lstrip("-").isdecimal() else f"{rest}:1" for rest in asked)
    return [each for rest in counted for each in parse_gpus(rest)]


def _generic_resources(text: str) -> Iterator[tuple[str, str]]:
    """Each name, and what follows it."""
    for item in text.split(",") if text.lower() != "none" else ():
        if not (found := _GRES.fullmatch(item)):
            raise ValueError("expected NAME, NAME:N or gpu:TYPE:N")
        if found[1] == "mps":
            raise unsupported("The generic resource mps", "Ask for shards.")
        yield found[1], found[2] or "1"


def parse_priority(text: str) -> int:
    if text.upper() == "TOP":
        return _HIGHEST_PRIORITY
    if not re.fullmatch("0*[1-9][0-9]{0,9}", text):
        raise ValueError("expected TOP or a number from 1, of which 2000 is normal")
    return min(int(text), _HIGHEST_PRIORITY)


def parse_licenses(text: str) -> tuple[str, ...]:
    if "|" in text:
        raise unsupported("A choice between licences")
    items = (re.sub(r"[*=](?=[0-9]+\Z)", ":", item.strip()) for item in text.split(",") if item.strip())
    return tuple(grammar.LICENSES.parse(",".join(item if ":" in item else f"{item}:1" for item in items)))


def parse_mail_types(text: str) -> dict[str, Any]:
    """The fields of the job."""
    types = set(grammar.NAMES.parse(text.upper()))
    if not types.issubset(_MAIL_TYPES):
        raise ValueError(f"expected {', '.join(_MAIL_TYPES)}")
    if "NONE" in types:
        types.clear()
    elif "ALL" in types:
        types.update(_ALL_MAIL)
    occasions = tuple(occasion for name, occasion in _OCCASIONS.items() if name in types)
    return {"notify_on_start": "BEGIN" in types, "notify_on_completion": "END" in types, "notify_on": occasions}


def show_mail_types(spec: JobSpec) -> str:
    chosen = {"BEGIN": spec.notify_on_start, "END": spec.notify_on_completion}
    chosen |= {name: occasion in spec.notify_on for name, occasion in _OCCASIONS.items()}
    return ",".join(name for name, is_sent in chosen.items() if is_sent)

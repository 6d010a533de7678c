"""The values of the options for GPUs, licences, priority and mail."""

import re

from packhorse.model.spec import grammar
from packhorse.slurm.options import unsupported

LABELS = ("wckey", "extra", "mcs-label")
"""The options that become custom properties of the same names."""

_HIGHEST_PRIORITY = 4000
_GPUS = re.compile(r"(?:([^:,]+):)?([0-9]{1,9})")
_GRES = re.compile(r"(?:gres[:/])?([^:]+)(?::(.+))?")
_MAIL_TYPES = {"NONE", "BEGIN", "END", "FAIL", "ALL", "ARRAY_TASKS"}
_OTHER_MAIL_TYPES = re.compile(r"REQUEUE|INVALID_DEPEND|STAGE_OUT|TIME_LIMIT(_[589]0)?")


def parse_gpus(text: str) -> int:
    if not (found := _GPUS.fullmatch(text)):
        raise ValueError("expected a number of GPUs")
    if found[1]:
        raise unsupported(f"The GPU type {found[1]}", "Put its nodes in a node group, and name that with --constraint.")
    return int(found[2])


def parse_gres(text: str) -> int:
    """The GPUs on each node."""
    if text.lower() == "none":
        return 0
    total = 0
    for item in text.split(","):
        if not (found := _GRES.fullmatch(item)):
            raise ValueError("expected gpu or gpu:N")
        if found[1] != "gpu":
            raise unsupported(f"The generic resource {found[1]}")
        rest = found[2] or "1"
        total += parse_gpus(rest if ":" in rest or rest.lstrip("-").isdecimal() else f"{rest}:1")
    return total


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


def parse_mail_types(text: str) -> frozenset[str]:
    """ALL is replaced by BEGIN and END."""
    types = set(grammar.NAMES.parse(text.upper()))
    if (name := min(types - _MAIL_TYPES, default=None)) is not None:
        if _OTHER_MAIL_TYPES.fullmatch(name):
            raise unsupported(f"--mail-type={name}")
        raise ValueError("expected NONE, BEGIN, END, FAIL, ALL or ARRAY_TASKS")
    if "FAIL" in types and not types & {"END", "ALL"}:
        raise unsupported("--mail-type=FAIL without END", "The notice of the end is sent however a job ends.")
    return frozenset(() if "NONE" in types else types | {"BEGIN", "END"} if "ALL" in types else types)

"""`packhorse quota`."""

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import click

from packhorse.cli import display
from packhorse.cli.options import connect, json_option, megabytes, print_json, scheduler_option
from packhorse.client.quotas import change_quota, list_quotas
from packhorse.model.api.quotas import QuotaChange, QuotaInfo
from packhorse.model.errors import suggestion
from packhorse.model.quotas import UNLIMITED, Period
from packhorse.model.reasons import Cap
from packhorse.model.spec import grammar
from packhorse.slurm.units import show_megabytes


def _count(text: str) -> int:
    if not re.fullmatch(r"\d{1,9}", text, re.ASCII):
        raise ValueError(f"{text!r} is not a whole number from 0 to 999,999,999, or `unlimited`.")
    return int(text)


def _hours(text: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d*)?|\.\d+", text, re.ASCII):
        raise ValueError(f"{text!r} is not a number from 0 to 999,999,999, or `unlimited`.")
    return float(text)


def _period(text: str) -> Period:
    if text.lower() not in list(Period):
        raise ValueError(f"{text!r} is not day, week or month.")
    return Period(text.lower())


_SETTINGS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "cores": (Cap.CORES, _count),
    "gpus": (Cap.GPUS, _count),
    "memory": (Cap.MEMORY, lambda text: 0 if text == "0" else megabytes(text)),
    "jobs": (Cap.JOBS, _count),
    "core-hours": (Cap.CORE_HOURS, _hours),
    "period": ("period", _period),
    "members": ("members", grammar.NAMES.parse),
}


def _setting(word: str) -> tuple[str, Any]:
    name, equals, text = word.partition("=")
    if not equals or name.lower() not in _SETTINGS:
        hint = suggestion(name, _SETTINGS) if equals else ""
        raise ValueError(f"{word!r} is not NAME=VALUE with one of {', '.join(_SETTINGS)}.{hint}")
    field, parse = _SETTINGS[name.lower()]
    if not text:
        return str(field), None
    return str(field), UNLIMITED if isinstance(field, Cap) and text.lower() == "unlimited" else parse(text)


@click.group()
def quota() -> None:
    """Cap what a user or a project may hold and use.

    \b
    packhorse quota set 'user:*' cores=64 gpus=2
    packhorse quota set project:wing core-hours=50000 members=ann,bob
    """


@quota.command("set")
@click.argument("subject", metavar="user:NAME|project:NAME")
@click.argument("settings", metavar="CAP=VALUE...", type=_setting, nargs=-1, required=True)
@scheduler_option
def set_quota(subject: str, settings: Sequence[tuple[str, Any]]) -> None:
    """Set some caps, and leave the others. The name * is the default for each user or project.

    \b
    cores=N gpus=N memory=SIZE jobs=N   What their running jobs may hold together
    core-hours=N period=day|week|month  What they may use in each period; a month by default
    members=USER,...                    Who may name the project

    An empty value removes a cap, and `unlimited` overrides the default.
    """
    _change(QuotaChange(subject=subject, **dict(settings)))


@quota.command()
@click.argument("subject", metavar="user:NAME|project:NAME")
@scheduler_option
def remove(subject: str) -> None:
    """Remove a quota. The default then applies, if there is one."""
    _change(QuotaChange.removing(subject))


@quota.command("list")
@json_option
@scheduler_option
def list_(as_json: bool) -> None:
    """Show each cap, and how much of it is in use."""
    found = list_quotas(connect())
    if as_json:
        print_json(found)
    elif found:
        display.print_table(["For", "Cores", "GPUs", "Memory", "Jobs", "Core-hours", "Members"], [*map(_row, found)])
    else:
        print("There are no quotas.")


def _change(change: QuotaChange) -> None:
    for note in change_quota(connect(), change).notes:
        print(f"Note: {note}", file=sys.stderr)


def _row(info: QuotaInfo) -> list[str]:
    return [info.subject, *(_cell(info, cap) for cap in Cap), ",".join(info.effective.members or ())]


def _cell(info: QuotaInfo, cap: Cap) -> str:
    total, used = getattr(info.effective, cap), getattr(info.used, cap)
    if total is None or total == UNLIMITED:
        return "" if total is None else "unlimited"
    show = show_megabytes if cap is Cap.MEMORY else lambda amount: grammar.show_number(round(amount, 3))
    text = show(total) if used is None else f"{show(used)} of {show(total)}"
    return f"{text} a {info.effective.period or Period.MONTH}" if cap is Cap.CORE_HOURS else text

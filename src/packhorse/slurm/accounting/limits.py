"""Slurm's limits of an association as quotas: `GrpTRES`, `GrpTRESMins`, `GrpJobs` and `MaxJobs`."""

from collections.abc import Sequence
from typing import Any

from packhorse.client.calls import Client
from packhorse.client.quotas import change_quota, list_quotas
from packhorse.model.api.quotas import QuotaChange
from packhorse.model.quotas import PROJECT, UNLIMITED, USER, Quota
from packhorse.model.spec import grammar
from packhorse.slurm import tool, units
from packhorse.slurm.options import Arguments, Failure, unsupported

_CAPS = {
    "grptres": {"cpu": "cores", "gres/gpu": "gpus", "mem": "memory_mb"},
    "grptresmins": {"cpu": "core_hours"},
}
_PLAIN = {"maxjobs": "jobs", "grpjobs": "jobs", "grpcpus": "cores", "grpmem": "memory_mb", "grpcpumins": "core_hours"}


def cap(quota: Quota, name: str) -> int | None:
    """Core-hours are given in minutes."""
    amount = getattr(quota, name)
    return None if amount in (None, UNLIMITED) else round(amount * 60 if name == "core_hours" else amount)


def show_tres(quota: Quota, limit: str) -> str:
    amounts = {tres: amount for tres, name in _CAPS[limit].items() if (amount := cap(quota, name)) is not None}
    return ",".join(f"{tres}={units.show_megabytes(n) if tres == 'mem' else n}" for tres, n in amounts.items())


def modify(client: Client, arguments: Arguments, entity: str, words: Sequence[str]) -> None:
    if entity.lower() not in ("user", "users", "account", "accounts"):
        raise unsupported(f"Modifying {entity}", "Quotas are for a user or an account. A job template limits each job.")
    prefix = USER if entity.lower().startswith("user") else PROJECT
    names, caps, is_setting = list[str](), dict[str, Any](), False
    for word in words:
        key, equals, value = word.partition("=")
        if word.lower() in ("set", "where"):
            is_setting = word.lower() == "set"
        elif is_setting:
            caps |= _caps(key, value, prefix)
        elif not equals or key.lower().removesuffix("s") in ("name", entity.lower().removesuffix("s")):
            names += grammar.NAMES.parse(value if equals else word)
        elif key.lower() not in ("cluster", "clusters") or value.lower() != tool.cluster_name(client).lower():
            raise unsupported(f"The condition {word}", "A user's quota holds for all of that user's jobs together.")
    if not (names and caps):
        raise Failure(f"Name the {entity} and a limit, as in `modify {entity} NAME set GrpTRES=cpu=64`.")
    stated = {each.subject for each in list_quotas(client) if each.stated != Quota()}
    for subject in (prefix + (name.lower() if prefix == PROJECT else name) for name in names):
        if subject in stated or any(amount is not None for amount in caps.values()):
            tool.show_notes("sacctmgr", change_quota(client, QuotaChange(subject=subject, **caps)))
    if "quiet" not in arguments.values:
        print(
            f" Modified {entity.lower().removesuffix('s')} associations...", *(f"  {each}" for each in names), sep="\n"
        )


def _caps(limit: str, value: str, prefix: str) -> dict[str, int | float | None]:
    if limit.lower() == "maxjobs" and prefix == PROJECT:
        raise unsupported("MaxJobs of an account", "GrpJobs caps the account as a whole, and MaxJobs a user.")
    if name := _PLAIN.get(limit.lower()):
        return {name: _amount(name, value, limit)}
    if limit.lower() not in _CAPS:
        raise unsupported(f"The limit {limit}", "GrpTRES, GrpTRESMins, GrpJobs and MaxJobs can be set.")
    caps = {}
    for item in value.split(","):
        tres, _, text = item.partition("=")
        if not (name := _CAPS[limit.lower()].get(tres.lower())):
            raise unsupported(f"{limit} of {tres!r}", f"It can have {', '.join(_CAPS[limit.lower()])}.")
        caps[name] = _amount(name, text, limit)
    return caps


def _amount(name: str, text: str, limit: str) -> int | float | None:
    if text in ("-1", "0"):
        return None if text == "-1" else 0
    try:
        amount = units.parse_megabytes(text) if name == "memory_mb" else units.parse_count(text)
    except ValueError:
        raise Failure(f"Invalid value for {limit}: {text!r}") from None
    return amount / 60 if name == "core_hours" else amount

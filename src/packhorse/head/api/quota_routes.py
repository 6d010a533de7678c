"""/api/v1/quotas."""

import time
from collections import defaultdict

from msgspec import UNSET
from msgspec.structs import replace
from sqlalchemy import Connection

from packhorse.head.api.routing import Call, route
from packhorse.head.auth.permissions import Access
from packhorse.model.api import Receipt
from packhorse.model.api.quotas import QuotaChange, QuotaInfo
from packhorse.model.api.reports import Grouping, ReportQuery
from packhorse.model.errors import PackhorseError
from packhorse.model.quotas import EACH, PROJECT, USER, Period, checked_subject
from packhorse.model.records import HOUR
from packhorse.scheduler import events
from packhorse.scheduler.handlers import quota_requests
from packhorse.store.history import reports


@route("GET", "/quotas", Access.SEE_CLUSTER)
async def list_quotas(call: Call) -> list[QuotaInfo]:
    """List the quotas, and how much of each is in use."""
    return await call.context.head.query(quota_requests.listing)


@route("PATCH", "/quotas", Access.ADMINISTRATOR)
async def change_quota(call: Call, body: QuotaChange) -> Receipt:
    """Set or remove some caps of one user or project. A quota goes with its last one."""
    subject, notes = checked_subject(body.subject), list[str]()
    if subject.startswith(USER):
        subject = USER + await _account(call, subject.removeprefix(USER), notes)
    if isinstance(body.members, tuple):
        body.members = tuple(dict.fromkeys([await _account(call, name, notes) for name in body.members]))
    begins_count = body.core_hours is not UNSET or body.period is not UNSET
    used = await call.context.head.store.read(_used_so_far, time.time()) if begins_count else {}
    receipt = await call.change(events.ChangeQuota(replace(body, subject=subject), used))
    return replace(receipt, notes=notes + receipt.notes)


async def _account(call: Call, name: str, notes: list[str]) -> str:
    """One that is unknown is kept as it was typed: it may be about to be made, or its quota about to be removed."""
    try:
        return name if name == EACH else (await call.context.callers.account(name))[0]
    except PackhorseError as error:
        notes.append(str(error))
        return name


def _used_so_far(connection: Connection, now: float) -> dict[Period, dict[str, float]]:
    used: dict[Period, dict[str, float]] = {period: defaultdict(float) for period in Period}
    for period, core_seconds in used.items():
        query = ReportQuery(by=[Grouping.USER, Grouping.PROJECT], since=period.around(now)[0])
        for row in reports.report(connection, query, now).rows:
            core_seconds[f"{USER}{row.user}"] += row.core_hours * HOUR
            if row.project:
                core_seconds[PROJECT + row.project.lower()] += row.core_hours * HOUR
    return used

"""/api/v1/report."""

import time

from packhorse.head.api.routing import Call, route
from packhorse.head.auth.permissions import Access
from packhorse.model.api.reports import Report, ReportQuery
from packhorse.store import reports


@route("GET", "/report", Access.USER)
async def get_report(call: Call, query: ReportQuery) -> Report:
    """Core-hours, GPU-hours, waits and failures over a period. Purged and running jobs count too."""
    return await call.context.head.store.read(reports.report, query, time.time())

"""Purges old jobs in steps so small that the commit loop never waits long for the store."""

import asyncio
import logging
import time

from sqlalchemy.exc import DBAPIError

from packhorse.head.commit_loop import Head
from packhorse.model.errors import Unavailable
from packhorse.scheduler.events import PurgeJobs
from packhorse.store import access, elements, queries, writes

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 2
_LEAST_AGE_SECONDS = 2
"""Whoever waits for a job must get to see how it ended."""
_JOBS_PER_STEP = 200


async def keep_purging(head: Head) -> None:
    while True:
        try:
            await purge(head, max(head.settings.history_days * 86_400, _LEAST_AGE_SECONDS))
            await _purge_audit_trail(head)
        except (DBAPIError, Unavailable) as error:
            log.warning("cannot purge: %s", error)
        await asyncio.sleep(_INTERVAL_SECONDS)


async def _purge_audit_trail(head: Head) -> None:
    before = time.time() - head.settings.audit_days * 86_400
    if await head.store.glance(access.has_old_actions, before):
        while await head.store.write(access.purge_actions, before):
            pass


async def purge(head: Head, age_seconds: float) -> None:
    before = time.time() - age_seconds
    while True:
        expired = await head.store.read(queries.expired_jobs, before, _JOBS_PER_STEP)
        if expired:
            await head.ask(PurgeJobs(expired, *await head.store.read(elements.of_jobs, expired)))
        while await head.store.write(writes.purge_some):
            pass
        if len(expired) < _JOBS_PER_STEP:
            return

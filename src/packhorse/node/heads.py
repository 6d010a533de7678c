"""Tells a node which of its heads is the active one. A standby does not listen, and each takeover raises the term."""

import asyncio
import logging
import random
from collections.abc import Collection

import aiohttp
import msgspec

from packhorse.model.api import Health

log = logging.getLogger(__name__)

_ASKING_SECONDS = 1
_TIMEOUT = aiohttp.ClientTimeout(total=10)


async def active(
    heads: Collection[aiohttp.ClientSession], *, after: int | None = None
) -> tuple[aiohttp.ClientSession, int]:
    """Wait until one answers with a term later than `after`. Each is asked by itself, as a frozen one only hangs."""
    asking = [asyncio.create_task(_until_active(head, after)) for head in heads]
    try:
        return await next(iter(asyncio.as_completed(asking)))
    finally:
        for task in asking:
            task.cancel()


async def _until_active(head: aiohttp.ClientSession, after: int | None) -> tuple[aiohttp.ClientSession, int]:
    complaint = ""
    while True:
        try:
            async with head.get("/api/v1/health", timeout=_TIMEOUT) as reply:
                term = msgspec.json.decode(await reply.read(), type=Health).term
            if after is None or term > after:
                return head, term
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            if after is None and str(error) != complaint:
                log.warning("cannot reach one of the heads: %s", complaint := str(error))
        await asyncio.sleep(_ASKING_SECONDS * random.uniform(0.5, 1))  # So that thousands do not ask in step.

"""For work that must not be left half done."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

Answer = TypeVar("Answer")


async def to_the_end(work: Awaitable[Answer]) -> Answer:
    """A cancellation takes effect only once the work has ended."""
    running = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(running)
    finally:
        while not running.done():
            with suppress(asyncio.CancelledError):  # The first is already on its way up.
                await asyncio.wait((running,))

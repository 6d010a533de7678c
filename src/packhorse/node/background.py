"""Runs coroutines that nobody waits for."""

import asyncio
from collections.abc import Coroutine
from typing import Any

_running: set[asyncio.Task[None]] = set()
"""The event loop holds its tasks only weakly."""


def spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    _running.add(task := asyncio.create_task(work))
    task.add_done_callback(_running.discard)
    return task

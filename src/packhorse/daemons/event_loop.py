"""A daemon's event loop, and the signals that end it."""

import asyncio
import signal
import sys
from collections.abc import Coroutine
from typing import Any

from packhorse.daemons import logs
from packhorse.model.errors import PackhorseError, first_cause

if sys.platform == "win32":
    from asyncio import run as _run
else:
    from uvloop import run as _run


def run(daemon: Coroutine[Any, Any, None]) -> None:
    """Run a daemon to its end. An error that is meant for the user comes out of its task groups on its own."""
    logs.start()
    try:
        _run(daemon)
    except ExceptionGroup as group:
        known, unknown = group.split(PackhorseError)
        if known is None or unknown:
            raise
        raise first_cause(known) from None


def stop_on_signal() -> asyncio.Event:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    if sys.platform == "win32":
        for number in (signal.SIGBREAK, signal.SIGINT):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
    else:
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
    return stop

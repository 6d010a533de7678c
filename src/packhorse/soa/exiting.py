"""HPC Pack's OnExiting event."""

import traceback
from collections.abc import Callable
from typing import TypeVar

Callback = TypeVar("Callback", bound=Callable[[], object])

_callbacks: list[Callable[[], object]] = []


def on_exiting(callback: Callback) -> Callback:
    """Have `callback` called when this host is asked to exit. It can be a decorator, and outside a host does nothing.

    It runs in a thread of its own, perhaps beside a call, and has until the end of TaskCancelGracePeriod.
    """
    _callbacks.append(callback)
    return callback


def run_callbacks() -> None:
    """The latest first, as with `atexit`."""
    while _callbacks:
        try:
            _callbacks.pop()()
        except BaseException:
            traceback.print_exc()

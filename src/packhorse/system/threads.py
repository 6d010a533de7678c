"""For blocking calls that may never return."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Answer = TypeVar("Answer")


def on_daemon_thread(work: Callable[[], Answer]) -> Future[Answer]:
    """In an executor it could hold up other work, and a process that stops would wait for it."""
    outcome: Future[Answer] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome

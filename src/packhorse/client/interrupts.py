"""Notices that a command is no longer wanted: by Ctrl-C, or because its reader has left."""

import os
import select
import signal
import sys
from contextlib import suppress

from packhorse.client.calls import Client
from packhorse.model import api
from packhorse.model.errors import WrongState


class CtrlC:
    """Only counts, so that a press which lands while the job is being submitted still cancels it."""

    def __init__(self) -> None:
        self._presses = self._handled = 0
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # As it is for a script's background commands.
            signal.signal(signal.SIGINT, self._count)

    def cancel_if_pressed(self, client: Client, job_id: int) -> None:
        if self._presses > self._handled:
            self._handled, force = self._presses, self._presses > 1
            with suppress(WrongState):
                client.stop_job(job_id, "cancel", api.JobStop(force=force, message="Ctrl-C"))
            hint = "" if force else " Ctrl-C again skips the grace period."
            print(f"\nCanceling job {job_id}.{hint}", file=sys.stderr)

    def _count(self, *_: object) -> None:
        self._presses += 1
        if self._presses > 2:
            raise KeyboardInterrupt


class Reader:
    """Whoever reads standard output. A command that has nothing to write would not notice that they have left."""

    def __init__(self) -> None:
        self._gone = False

    def check(self) -> None:
        """Raises BrokenPipeError at the second call after they left, so that a job that is just ending is let end."""
        if self._gone:
            raise BrokenPipeError
        if sys.platform != "win32" and not os.isatty(1):  # Closing the terminal cancels nothing.
            poll = select.poll()
            poll.register(1, 0)
            self._gone = any(events & select.POLLERR for _, events in poll.poll(0))

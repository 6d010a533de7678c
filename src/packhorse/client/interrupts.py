"""Turns Ctrl-C into a cancel of the job that a command is watching."""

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
            print(f"\nCanceling job {job_id}.{' Ctrl-C again skips the grace period.' * (not force)}", file=sys.stderr)

    def _count(self, *_: object) -> None:
        self._presses += 1
        if self._presses > 2:
            raise KeyboardInterrupt

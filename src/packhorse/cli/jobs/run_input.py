"""Decides what becomes of the standard input of `packhorse run` and `retry`."""

import glob
import os
import stat
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from packhorse.client.calls import Client
from packhorse.model.api import JobInfo
from packhorse.model.errors import PackhorseError
from packhorse.model.spec.specs import TaskSpec
from packhorse.model.spec.systems import System

if TYPE_CHECKING:
    from packhorse.client.stdio.piped_input import PipedInput


class RunInput:
    def __init__(self) -> None:
        self._piped: PipedInput | None = None

    def given_to(self, task: TaskSpec, *, detach: bool) -> TaskSpec:
        """A little input that is all there is stored with the task. Any other is passed on while the task runs."""
        if not self._find():
            return task
        assert self._piped
        source, data = self._piped.source, self._piped.source.all_if_small()
        if data is not None or (detach and not source.has_data() and not _is_fed()):
            self._piped = None
        elif detach:
            print("Note: this input is not stored with a detached job, which fails if it reads it.", file=sys.stderr)
        return replace(task, input_data=data or b"", piped_input=self._piped is not None)

    def given_again(self, task: TaskSpec) -> None:
        if task.piped_input and not self._find():
            print(
                "Note: the input that was piped to this job is gone. If it reads that, pipe it here.", file=sys.stderr
            )

    def serve(self, client: Client, job_id: int) -> None:
        if self._piped:
            self._piped.serve(client, job_id)

    def check_arrival(self, client: Client, job: JobInfo) -> None:
        if self._piped and self._piped.is_unclaimed and self._piped.source.has_data():
            for name in job.used_nodes:
                if System.WINDOWS.group in client.node(name).groups:
                    raise PackhorseError(f"The piped input did not reach {name}, a Windows node. Put it in a file.")

    def _find(self) -> bool:
        try:
            mode = os.fstat(0).st_mode
        except OSError:
            return False
        if stat.S_ISCHR(mode) or stat.S_ISDIR(mode):  # A terminal or /dev/null.
            return False
        if sys.platform == "win32":
            print("Note: on Windows, standard input is not passed on to the job.", file=sys.stderr)
            return False
        from packhorse.client.stdio.piped_input import PipedInput

        self._piped = PipedInput()
        return True


def _is_fed() -> bool:
    """Whether standard input is some command's output, and not just an idle pipe, as from ssh."""
    if not stat.S_ISFIFO(os.fstat(0).st_mode):
        return False
    for path in glob.iglob("/proc/[0-9]*/fd/1"):
        with suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(0)):
                return True
    return False

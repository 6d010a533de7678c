"""Decides what becomes of the standard input of `packhorse run` and `retry`."""

import glob
import os
import stat
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from packhorse.model.spec.specs import TaskSpec

if TYPE_CHECKING:
    from packhorse.client.stdio.piped_input import PipedInput


def given_to(task: TaskSpec, *, detach: bool) -> tuple[TaskSpec, "PipedInput | None"]:
    """The task, with the input if that is little and all there is. Any other is to be passed on while the task runs."""
    if not (piped := _find()):
        return task, None
    data = piped.source.all_if_small()
    if data is not None or (detach and not piped.source.has_data() and not _is_fed()):
        return replace(task, input_data=data or b""), None
    if detach:  # Refusing would break a loop round the command, whose own input this may be.
        print("Note: this input is not stored with a detached job, which fails if it reads it.", file=sys.stderr)
    return replace(task, piped_input=True), piped


def given_again(task: TaskSpec) -> "PipedInput | None":
    if not task.piped_input:
        return None
    if not (piped := _find()):
        print("Note: the input that was piped to this job is gone. If it reads that, pipe it here.", file=sys.stderr)
    return piped


def _find() -> "PipedInput | None":
    try:
        mode = os.fstat(0).st_mode
    except OSError:
        return None
    if stat.S_ISCHR(mode) or stat.S_ISDIR(mode):  # A terminal or /dev/null.
        return None
    if sys.platform == "win32":
        print("Note: on Windows, standard input is not passed on to the job.", file=sys.stderr)
        return None
    from packhorse.client.stdio.piped_input import PipedInput

    return PipedInput()


def _is_fed() -> bool:
    """Whether standard input is some command's output, and not just an idle pipe, as from ssh."""
    if not stat.S_ISFIFO(os.fstat(0).st_mode):
        return False
    for path in glob.iglob("/proc/[0-9]*/fd/1"):
        with suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(0)):
                return True
    return False

"""A forked child of a runner, for work that blocks or changes the process: hooks, plugins and resource limits.

The runner watches over it as it does over any task. What the child has to tell, it writes to a file in memory.
"""

import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import NoReturn

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from packhorse.model import text
from packhorse.model.protocol.hooks import ScriptResult
from packhorse.node.endings import Ending
from packhorse.node.refusals import LaunchError
from packhorse.system import syscalls


class Findings(Struct):
    scripts: list[ScriptResult] = []
    exports: dict[str, str | None] | None = None
    refusal: tuple[str, int | None] | None = None
    """Why the task was not started, and the exit code that it takes."""
    under_way: tuple[str, str, float] | None = None
    """A hook, its script and when it began."""


class Journal:
    """The child's end."""

    def __init__(self, file: int) -> None:
        self._file, self.findings = file, Findings()
        self.interrupted = 0
        """The signal that has asked it to stop, if one has."""

    def record(self, hook: str, script: str, action: Callable[[], Ending]) -> Ending:
        script, began = text.escape(script)[-1024:], time.monotonic()
        self.findings.under_way = hook, script, began
        self.save()
        ending = action()
        result = ending.result(hook, script, time.monotonic() - began)
        if result.failure and self.interrupted:
            result = replace(result, failure="stopped", timed_out=False)
        self.findings.scripts.append(result)
        self.findings.under_way = None
        self.save()
        return ending

    def outlast(self, signals: Iterable[int]) -> None:
        """A script that is told to stop may have last words, which somebody must read."""
        for number in signals:
            with suppress(OSError):  # A job may have chosen SIGKILL.
                signal.signal(number, lambda number, _: setattr(self, "interrupted", number))

    def succumb(self, signals: Iterable[int]) -> None:
        for number in signals:
            with suppress(OSError):
                signal.signal(number, signal.SIG_DFL)
        if self.interrupted:
            os._exit(128 + self.interrupted)

    def save(self) -> None:
        data = msgspec.msgpack.encode(self.findings)
        os.pwrite(self._file, data, 0)
        os.ftruncate(self._file, len(data))


class Child:
    def __init__(self, body: Callable[[Journal], int], streams: Mapping[int, int]) -> None:
        """`body` returns an exit code, or executes a program. `streams` are by the descriptors that they become."""
        try:
            self._file = syscalls.memfd_create("findings")
            self.pid = os.fork()
        except OSError as error:
            raise LaunchError(f"cannot make a process: {error.strerror}.") from None
        if not self.pid:
            _live(body, streams, Journal(self._file))

    def findings(self, interruption: str) -> Findings:
        """Once, after its end. `interruption` is the failure of a script that it did not see to the end."""
        found = Findings()
        with open(self._file, "rb") as file, suppress(msgspec.DecodeError):
            found = msgspec.msgpack.decode(file.read(), type=Findings)
        if found.under_way:
            hook, script, began = found.under_way
            found.scripts.append(ScriptResult(hook, script, time.monotonic() - began, interruption))
        return found


def _live(body: Callable[[Journal], int], streams: Mapping[int, int], journal: Journal) -> NoReturn:
    code = 126
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        for target, descriptor in streams.items():
            os.dup2(descriptor, target)
        code = body(journal)
    except LaunchError as error:
        journal.findings.refusal = str(error), error.exit_code
        journal.save()
    except BaseException as error:
        journal.findings.refusal = f"it could not be started: {error!a}.", code
        journal.save()
    finally:
        os._exit(code)

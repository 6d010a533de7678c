"""The executor for Windows. Its tasks end with it, and the head then runs them again."""

import asyncio
import ctypes
import os
import shutil
import sysconfig
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from packhorse.model.protocol.hooks import Flaw
from packhorse.model.protocol.messages import (
    AttemptResult,
    CheckHooks,
    Hardware,
    ListGraphicalSessions,
    MeasureGpus,
    MeasureMachine,
    OpenSplice,
    Outcome,
    Report,
    RunHook,
    Start,
    Stop,
    Subject,
)
from packhorse.node import nvml, usage
from packhorse.node.core import DesktopsSeen, Faltered
from packhorse.node.executor import Listener, Peer
from packhorse.node.refusals import LaunchError
from packhorse.node.windows import programs, sessions
from packhorse.node.windows.logon import log_on
from packhorse.node.windows.runner import Runner, Setup
from packhorse.system import acls, script_patterns
from packhorse.system.output_store import OutputStore

_PEEK_SECONDS = 2
_DESKTOP_SECONDS = 3
_KILL_POLL = 0.05


class WindowsExecutor:
    def __init__(
        self,
        hardware: Hardware,
        system: dict[str, str],
        output: OutputStore,
        *,
        job_files: Path,
        mapped_users: Collection[str],
    ) -> None:
        """The jobs of `mapped_users` run under the node manager's own account."""
        shutil.rmtree(job_files, ignore_errors=True)
        with suppress(FileExistsError):
            acls.create_folder(job_files)
        output.drop_unsealed()
        # Whoever started the node manager may have made it ignore CTRL_C, and its tasks would inherit that.
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
        mapped = frozenset(map(str.lower, mapped_users))
        self._setup = Setup(hardware, system, sysconfig.get_path("scripts"), job_files, mapped)
        self._output, self._loop = output, asyncio.get_running_loop()
        self._runners: dict[str, Runner] = {}
        """Those whose work has not ended."""
        self._background: set[asyncio.Task[None]] = set()
        self._listener: Listener = lambda _: None

    def adopt(self, listener: Listener) -> dict[str, Report | None]:
        self._listener = listener
        return {}

    def watch_desktops(self) -> None:
        self._listener(DesktopsSeen(sessions.desktops()))
        self._spawn(self._poll_desktops())

    def start(self, order: Start | RunHook) -> None:
        outputs: list[int] = []
        try:
            for error_stream in (False, True) if isinstance(order, Start) and order.task.split_streams else (False,):
                outputs.append(self._output.create(order.work_id, error_stream))
        except OSError as error:
            for descriptor in outputs:
                os.close(descriptor)
            lost = AttemptResult(order.numbers[0], Outcome.LOST, message=f"the node could not start it: {error}.")
            self._tell(Report(order.work_id, [lost]))
            return
        self._runners[order.work_id] = Runner(order, self._setup, outputs, self._tell)
        if order.report_after:
            self._loop.call_later(order.report_after, self._with, order.work_id, Runner.hand_back)

    def stop(self, order: Stop) -> None:
        self._with(order.work_id, lambda runner: runner.stop(order))

    def destroy(self, work_id: str) -> None:
        self._with(work_id, Runner.destroy)
        self._with(work_id, lambda runner: self._spawn(self._end_when_gone(runner)))

    def progress(self, work_id: str) -> Report | None:
        return runner.progress() if (runner := self._runners.get(work_id)) else None

    def abandon(self, work_id: str) -> Report:
        return self._runners[work_id].last_report()

    async def peek(self, work_id: str) -> bytes:
        if runner := self._runners.get(work_id):
            with suppress(TimeoutError):
                return await asyncio.wait_for(asyncio.to_thread(runner.peek), _PEEK_SECONDS)
        return b""

    async def splice(self, request: OpenSplice, peer: Peer) -> None:
        """Splices serve steps and X11, whose runs have been refused. The client learns that from the head."""

    def prune(self) -> None:
        """Nothing here waits for a client."""

    def inspect(self, subject: Subject) -> object:
        match subject:
            case MeasureGpus():
                return nvml.measure()
            case MeasureMachine():
                return usage.measure()
            case ListGraphicalSessions():
                return sessions.logged_on()
        return self._check_hooks(subject)

    def forget(self, work_id: str) -> None:
        """Nothing is kept of work that has ended, apart from its output."""

    async def close(self) -> None:
        self._listener = lambda _: None
        for task in self._background:
            task.cancel()
        for runner in self._runners.values():
            runner.destroy()

    def _check_hooks(self, subject: CheckHooks) -> list[Flaw]:
        problems = ["every task will fail, as a Windows node cannot run plugins"] if subject.plugins else []
        for user in set(subject.users) - {"root"}:
            try:
                log_on(user, self._setup.mapped_users).close()
            except LaunchError as error:
                problems.append(str(error).rstrip("."))
        return [*script_patterns.flaws(subject.scripts, programs.problem), *map(Flaw, problems)]

    def _with(self, work_id: str, action: Callable[[Runner], None]) -> None:
        if runner := self._runners.get(work_id):
            action(runner)

    def _tell(self, news: Report | Faltered) -> None:
        with suppress(RuntimeError):  # The node manager has stopped.
            self._loop.call_soon_threadsafe(self._hear, news)

    def _hear(self, news: Report | Faltered) -> None:
        if isinstance(news, Report) and news.ended:
            runner = self._runners.pop(news.work_id, None)
            self._output.seal(news, runner.job_id if runner else 0)
        self._listener(news)

    async def _end_when_gone(self, runner: Runner) -> None:
        """Its thread may be held up by a share that does not answer. It starts nothing when it wakes."""
        while runner.alive:
            await asyncio.sleep(_KILL_POLL)
        runner.end()

    async def _poll_desktops(self) -> None:
        """Windows tells only a window or a service of a logon, and the node manager may be neither."""
        while True:
            await asyncio.sleep(_DESKTOP_SECONDS)
            self._listener(DesktopsSeen(await asyncio.to_thread(sessions.desktops)))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.discard)

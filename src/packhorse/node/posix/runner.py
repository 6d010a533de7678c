"""A runner: the parent of one task at a time, for one user."""

import math
import os
import resource
import select
import signal
import socket
import time
from contextlib import suppress

from packhorse.model import plugins, text
from packhorse.model.errors import InvalidRequest
from packhorse.model.grammar import show_number
from packhorse.model.hooks import TIMED_OUT
from packhorse.model.messages import Outcome, Result, RunHook, Stop, Work
from packhorse.node.environment import Account
from packhorse.node.posix import account, channel, limits, processes, spool
from packhorse.node.posix.capture import PEEK_BYTES, Capture, end_of_file
from packhorse.node.posix.job_hooks import HookLauncher
from packhorse.node.posix.launch import Launcher, Process
from packhorse.node.posix.paths import LaunchError

_KILL_SECONDS = 3
"""A process that survives SIGKILL for this long is left to the fork server and the node manager."""
_KILL_INTERVAL = 0.05
_REAP_INTERVAL = 5
"""A tracer that detaches from the runner can swallow a SIGCHLD, which must not leave the run hanging."""
_SHORT_RUN_SECONDS = 0.1
_SHELL_FAILURES = (126, 127)
_MOST_SCRIPTS = 1000


class Run:
    """One attempt, from its start until the last of its descendants has gone."""

    def __init__(self, number: int, process: Process, order: Work, outputs: list[int], cancel_signal: int) -> None:
        self.number, self.process = number, process
        self.captures = [Capture(file, order.output_limit) for file in outputs]
        self.result = Result(number, Outcome.EXITED)
        self.alive = True
        self._order, self._cancel_signal = order, cancel_signal
        self._limit_at = time.monotonic() + order.runtime if order.runtime else math.inf
        self._kill_at = self._give_up_at = self._clean_up_by = math.inf
        self._epilog_pid = 0

    @property
    def wake_at(self) -> float:
        return min(self._limit_at, self._kill_at)

    def stop(self, order: Stop) -> None:
        self._clean_up_by = min(self._clean_up_by, time.monotonic() + order.grace + max(order.clean_up, 1))
        if self._epilog_pid:
            self._kill_at = min(self._kill_at, self._clean_up_by)
        else:
            self._interrupt(Outcome.STOPPED, order.grace)

    def begin_epilogs(self) -> bool:
        """Once the task has gone. Nothing that becomes of them changes its result."""
        if self.process.epilogs is None:
            return False
        with suppress(LaunchError):
            self.process.children.append(child := self.process.epilogs(self.result.exit_code))
            self._epilog_pid, self.alive, self._limit_at, self._give_up_at = child.pid, True, math.inf, math.inf
            self._kill_at = min(self._clean_up_by, time.monotonic() + self.process.epilog_seconds + _KILL_SECONDS)
        return self.alive

    def collect(self) -> None:
        """Enter what the runner's own children had to tell."""
        result = self.result
        for child in self.process.children:
            stopped = result.outcome is Outcome.STOPPED and child.pid != self._epilog_pid
            late = result.outcome is Outcome.TIMED_OUT or child.pid == self._epilog_pid
            found = child.findings("stopped" if stopped else TIMED_OUT if late else "killed")
            result.scripts += tuple(found.scripts[: _MOST_SCRIPTS // 2])
            result.exports = found.exports
            if found.refusal and child.pid == self.process.pid and result.outcome is Outcome.EXITED:
                result.outcome, result.exit_code = Outcome.NOT_STARTED, found.refusal[1]
                result.message = found.refusal[0][: spool.MESSAGE_CHARACTERS]
        for descriptor in self.process.descriptors:
            os.close(descriptor)

    def _interrupt(self, outcome: Outcome, grace: float) -> None:
        if self._kill_at == math.inf:
            self.result.outcome, self._limit_at = outcome, math.inf
            if grace:
                everyone = processes.descendants(os.getpid())
                processes.send(everyone, self._cancel_signal)
                processes.send(everyone, signal.SIGCONT)  # A stopped process could not act on the signal.
        self._kill_at = min(self._kill_at, time.monotonic() + grace)

    def reap(self) -> None:
        result = self.result
        try:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                result.user_seconds += usage.ru_utime
                result.kernel_seconds += usage.ru_stime
                result.peak_memory_kb = max(result.peak_memory_kb, usage.ru_maxrss)
                if pid == self.process.pid and not self._epilog_pid:
                    code = os.waitstatus_to_exitcode(status)
                    result.exit_code = code if code >= 0 else 128 - code
                    result.signal = max(0, -code)
                    if result.outcome is Outcome.EXITED:  # What it left behind goes at once.
                        self._kill_at, self._limit_at = 0, math.inf
                elif pid == self._epilog_pid:
                    self._kill_at = 0
        except ChildProcessError:
            self.alive = False

    def enforce_deadlines(self, now: float) -> bool:
        """False if some process will not die."""
        if now >= self._limit_at:
            self.result.message = f"its run time of {show_number(self._order.runtime or 0)} s was used up."
            self._interrupt(Outcome.TIMED_OUT, self._order.grace)
        if now >= self._kill_at:
            processes.send(processes.descendants(os.getpid()), signal.SIGKILL)
            self._kill_at, self._give_up_at = now + _KILL_INTERVAL, min(self._give_up_at, now + _KILL_SECONDS)
        return now < self._give_up_at

    def peek(self) -> bytes:
        ends = [capture.end for capture in self.captures] + [
            end_of_file(text.to_bytes(path)) for path in dict.fromkeys(self.process.files)
        ]
        ends = [end for end in ends if end]
        return b"".join(end[-PEEK_BYTES // len(ends) :] for end in ends)


class Runner:
    def __init__(self, manager: socket.socket, listener: socket.socket) -> None:
        self._manager: socket.socket | None = manager
        self._listener = listener
        self._orphaned = False
        self._children = processes.watch_children()
        self._poll = select.poll()
        self._poll.register(self._children, select.POLLIN)
        self._poll.register(manager, select.POLLIN)
        self._all_cpus = os.sched_getaffinity(0)
        self._account: Account | None = None
        self._plugins: dict[str, object] = {}
        self._memory_events: int | None = None
        self._lingering = False
        self._report_at = math.inf
        # The runs of a lease take turns on the same pipes, as nothing of one run is left when the next begins.
        self._readers: list[int] = []
        self._writers: list[int] = []

    def serve(self) -> int:
        """Run leases until the node manager hangs up. The exit status is 0 only if no process is left."""
        while self._manager and not self._orphaned:
            message, descriptors = channel.receive(self._manager)
            if message is None:
                break
            if isinstance(message, channel.Run):
                join_cgroup(message.cgroup)
                if message.memory_group:
                    join_cgroup(message.memory_group)
                    self._memory_events = limits.open_memory_events(message.memory_group)
                if not self._run_lease(descriptors[0], descriptors[1:]):
                    return 1
            elif isinstance(message, channel.Peek):
                self._say(channel.PEEKED)
        return 0

    def _run_lease(self, descriptor: int, outputs: list[int]) -> bool:
        assignment, record = spool.assignment(descriptor), spool.Writer(descriptor)
        assert assignment is not None
        self._open_pipes(len(outputs))
        order, launcher = assignment.order, None
        with suppress(OSError):  # The CPUs may have been taken from the node since it counted them.
            os.sched_setaffinity(0, assignment.host.cpus or self._all_cpus)
        self._lingering = False
        self._report_at = time.monotonic() + order.report_after if order.report_after else math.inf
        # A child's peak includes what it shared with this process before it replaced itself.
        own_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + 1024

        for number in order.numbers:
            if not record.has_room():  # The rest is handed back.
                break
            record.append(spool.Began(number))
            start_time, began = time.time(), time.monotonic()
            try:
                launcher = launcher or self._launcher(assignment)
                run = Run(number, launcher.launch(number), order, outputs, launcher.cancel_signal)
            except LaunchError as error:
                message = str(error)[: spool.MESSAGE_CHARACTERS]
                result, clean = Result(number, Outcome.NOT_STARTED, error.exit_code, message), True
            else:
                clean = self._supervise(run, order, record)
                if clean and run.begin_epilogs():
                    clean = self._supervise(run, order, record)
                result = self._conclude(run, own_memory)
            if self._memory_events is not None and limits.killed_for_memory(self._memory_events):
                self._report_at = 0  # The group's count of kills cannot be reset, so this run is the last in it.
                if result.outcome is Outcome.EXITED:
                    result.outcome, result.message = Outcome.BROKEN, limits.memory_message(order.memory_mb)
            now = time.monotonic()
            result.start_time, result.seconds = start_time, now - began
            record.append(spool.Ended(result))
            if not clean:
                return False
            if self._lingering or now >= self._report_at:
                break
        record.append(spool.Closed())
        self._say(channel.POKE)
        os.chdir("/")
        for reader in self._readers:
            self._poll.unregister(reader)
        for each in (descriptor, *outputs, *self._readers, *self._writers):
            os.close(each)
        return True

    def _launcher(self, assignment: spool.Assignment) -> Launcher | HookLauncher:
        order = assignment.order
        if self._account is None:
            names = order.hooks.plugins if not isinstance(order, RunHook) and order.hooks else ()
            try:
                self._plugins = {name: plugins.load(name) for name in names}  # The user may be unable to read them.
            except InvalidRequest as error:
                raise LaunchError(f"{error}.") from None
            self._account = account.become(order.user, keep_root=bool(names))
        assert order.user in (self._account.name, ""), "a runner serves one user"
        if isinstance(order, RunHook):
            return HookLauncher(order, assignment.host, self._writers)
        return Launcher(order, assignment.host, self._account, self._plugins, self._writers)

    def _open_pipes(self, count: int) -> None:
        self._readers, self._writers = map(list, zip(*(os.pipe() for _ in range(count)), strict=True))
        for reader in self._readers:
            os.set_blocking(reader, False)
            self._poll.register(reader, select.POLLIN)

    def _supervise(self, run: Run, order: Work, record: spool.Writer) -> bool:
        now = time.monotonic()
        reserve_at = now + _SHORT_RUN_SECONDS
        while True:
            wake_at = min(run.wake_at, self._report_at, reserve_at, now + _REAP_INTERVAL)
            ready = self._poll.poll(max(0, wake_at - now) * 1000)
            for descriptor, _ in ready:
                if descriptor == self._children:
                    os.read(descriptor, 4096)
                elif descriptor in self._readers:
                    self._read(run, descriptor)
                else:
                    self._hear(run, order.lease)
            run.reap()
            if not run.alive:
                return True
            now = time.monotonic()
            if now >= reserve_at:
                record.make_room()
                reserve_at = math.inf
            if now >= self._report_at:
                self._lingering, self._report_at = True, math.inf
                record.append(spool.Lingering())
                self._say(channel.POKE)
            if not run.enforce_deadlines(now):
                return False

    def _read(self, run: Run, pipe: int, size: int = 65536) -> None:
        with suppress(BlockingIOError):
            run.captures[self._readers.index(pipe)].feed(os.read(pipe, size))

    def _conclude(self, run: Run, own_memory: int) -> Result:
        for descriptor, _ in self._poll.poll(0):
            if descriptor in self._readers:
                self._read(run, descriptor, 2**20)  # No pipe holds more.
        for writer in self._writers:
            os.set_blocking(writer, True)  # The task may have changed that, and the next one shares the pipe.
        run.collect()
        result = run.result
        result.stdout = run.captures[0].result()
        result.stderr = run.captures[1].result() if len(run.captures) > 1 else None
        if result.peak_memory_kb <= own_memory:
            result.peak_memory_kb = 0
        if result.outcome is Outcome.EXITED and result.exit_code in _SHELL_FAILURES:
            # The shell's complaint is the only record of which program was missing.
            last_line = run.peek().strip().rpartition(b"\n")[2][-300:]
            result.message = last_line.replace(b"\0", b"").decode(errors="replace")
        return result

    def _hear(self, run: Run, lease: str) -> None:
        if self._manager is None:
            self._manager = self._listener.accept()[0]
            self._poll.unregister(self._listener)
            self._poll.register(self._manager, select.POLLIN)
            self._say(channel.POKE)
            return
        message, _ = channel.receive(self._manager)
        if message is None:
            self._poll.unregister(self._manager)
            self._poll.register(self._listener, select.POLLIN)
            self._manager.close()
            self._manager, self._orphaned = None, True
        elif isinstance(message, channel.Peek):
            self._say(channel.PEEKED + run.peek())
        elif isinstance(message, Stop) and message.lease == lease:
            self._report_at = 0
            if message.victims is None or run.number in message.victims:
                run.stop(message)

    def _say(self, packet: bytes) -> None:
        if self._manager:
            with suppress(OSError):  # Its successor will read the spool unasked.
                self._manager.send(packet, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)


def join_cgroup(path: str) -> None:
    if path:
        with suppress(OSError), open(f"{path}/cgroup.procs", "wb", buffering=0) as file:
            file.write(b"0")

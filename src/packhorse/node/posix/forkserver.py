"""Forks runners, and kills whatever a dead runner leaves behind. It holds no secret, and has imported all they need.

It keeps a copy of each runner's listening socket until that runner's last descendant has gone. So the socket answers
for exactly as long as something of the runner may be alive, which any node manager can test by connecting.
"""

import gc
import os
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module

from packhorse.node.posix import channel
from packhorse.node.posix.cgroups import limits
from packhorse.node.posix.process import account, processes
from packhorse.node.posix.runner import runner

_SWEEP_INTERVAL = 0.02
_UNICODE_FORMS = ("8_sig", "16", "16_le", "16_be", "32", "32_le", "32_be")
_LAZY_IMPORTS = ("ast", "unicodedata", *(f"encodings.utf_{kind}" for kind in _UNICODE_FORMS))
"""Python loads these on first use, when a runner may have become a user who cannot read them."""


class ForkServer:
    def __init__(self, manager: socket.socket, folder: str) -> None:
        self._manager: socket.socket | None = manager
        self._folder = folder
        self._children = processes.watch_children()
        self._listeners: dict[int, int] = {}
        """By the pid of the runner."""
        self._unswept: list[int] = []
        """The listeners of runners that died with processes below them."""

    def serve(self) -> None:
        """Serve until the node manager has gone, and the last runner too."""
        while self._manager or self._listeners or self._unswept:
            poll = select.poll()
            poll.register(self._children, select.POLLIN)
            if self._manager:
                poll.register(self._manager, select.POLLIN)
            for descriptor, _ in poll.poll(_SWEEP_INTERVAL * 1000 if self._unswept else None):
                if descriptor == self._children:
                    os.read(descriptor, 4096)
                    self._reap()
                elif self._manager:
                    message, descriptors = channel.receive(self._manager)
                    if isinstance(message, channel.Fork):
                        self._fork(message, *descriptors)
                    else:
                        self._manager = None
            if self._unswept:
                self._sweep()

    def _fork(self, request: channel.Fork, manager: int, listener: int) -> None:
        try:
            pid = os.fork()
        except OSError:  # Closing both tells the node manager that this runner is dead.
            traceback.print_exc()
            os.close(listener)
        else:
            if pid == 0:
                _become_runner(request, manager, listener)
            self._listeners[pid] = listener
            with suppress(OSError), open(f"{self._folder}/{request.name}.pid", "w") as file:
                file.write(processes.identity(pid))
        os.close(manager)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = changed
                if pid not in self._listeners:
                    continue
                if os.WIFSTOPPED(status):  # Its task stopped it, and it alone enforces that task's limits.
                    processes.send([pid], signal.SIGCONT)
                elif status == 0:
                    os.close(self._listeners.pop(pid))
                else:
                    self._unswept.append(self._listeners.pop(pid))

    def _sweep(self) -> None:
        orphans = processes.descendants(os.getpid(), sparing=self._listeners)
        processes.send(orphans, signal.SIGKILL)
        while self._unswept and not orphans:
            os.close(self._unswept.pop())


def _become_runner(request: channel.Fork, manager: int, listener: int) -> None:
    status = 1
    try:
        signal.set_wakeup_fd(-1)
        low, high = sorted((manager, listener))
        for first, stop in ((3, low), (low + 1, high), (high + 1, os.sysconf("SC_OPEN_MAX"))):
            os.closerange(first, stop)
        os.setsid()
        processes.become_subreaper()
        runner.join_cgroup(request.cgroup)
        status = runner.Runner(socket.socket(fileno=manager), socket.socket(fileno=listener)).serve()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def main() -> None:
    folder, descriptor, most_files = sys.argv[1:]
    # Tasks inherit ignored and blocked signals, and must start with none.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    processes.become_subreaper()
    limits.apply({"RLIMIT_MEMLOCK": -1})  # Fast networks pin the memory that they send from.
    limits.apply({"RLIMIT_NOFILE": int(most_files)})
    account.current_account()  # Loads the name service once, rather than in every runner.
    for module in _LAZY_IMPORTS:
        import_module(module)
    gc.freeze()  # A collection in a runner would copy every page that it shares with this process.
    ForkServer(socket.socket(fileno=int(descriptor)), folder).serve()


if __name__ == "__main__":
    main()

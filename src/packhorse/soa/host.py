"""A host: one sub-task of a service session. Calls run in its main thread, while another listens to the broker."""

import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from packhorse.model.errors import PackhorseError
from packhorse.soa import dialing, exiting, loading, messages, pickling
from packhorse.soa.executor import functions, output
from packhorse.soa.messages import FULL_BYTES, HASH_SEED_VARIABLE, TICKET_VARIABLE, Call, Functions, Ticket
from packhorse.soa.wire import Channel

OVERDUE_SECONDS = 0.1
"""A batch that takes this long is broken up, so that one long call keeps neither replies nor other calls waiting."""

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGBREAK") if hasattr(signal, name)]


class Host:
    def __init__(self, channel: Channel, node: str, capture: output.Capture | None) -> None:
        self._channel, self._node, self._capture = channel, node, capture
        self.shares: dict[int, messages.Share] = {}
        self._changed = threading.Condition()
        self._waiting: deque[Call] = deque()
        self._replies: list[messages.Reply] = []
        self._seconds, self._bytes = 0.0, 0
        self._began: float | None = None
        self._leaving = False
        self._callbacks = threading.Thread(target=exiting.run_callbacks)

    def serve(self, run: Callable[[Call], Any], most_calls: int | None) -> NoReturn:
        calls = 0
        with self._changed:
            if not self._leaving:
                self._channel.send(messages.Ready())
        while True:
            with self._changed:
                if self._replies and (not self._waiting or self._bytes >= FULL_BYTES):
                    self._report()
                while not self._waiting:
                    self._changed.wait()
                call, began = self._waiting.popleft(), time.perf_counter()
                self._began = self._began or began
            reply = pickling.answer(run, call, self._node)
            with self._changed:
                self._replies.append(reply)
                self._seconds += time.perf_counter() - began
                self._bytes += len(reply.payload)
                calls += 1
                if calls == most_calls:
                    self._report(hand_back=True, spent=True)

    def listen(self, signals: socket.socket) -> NoReturn:
        """The broker hangs up on a host that is leaving once that has no call, and on every host at the end."""
        with suppress(OSError):
            while True:
                self._listen_once(signals)
        with self._changed:
            asked_to_leave = self._leaving
            self._waiting.clear()
            self._leave()
        if not asked_to_leave:
            dialing.cancel_job_if_orphaned(self._channel.address, self._channel.context)
        self._callbacks.join()
        if self._capture:
            self._capture.close()
        _exit(0)

    def _listen_once(self, signals: socket.socket) -> None:
        with self._changed:
            timeout = OVERDUE_SECONDS if self._waiting or self._replies else None
        readable, _, _ = select.select(filter(None, [self._channel, signals, self._capture]), [], [], timeout)
        if self._channel in readable:
            self._channel.read()
        stopping = signals in readable and any(number in _STOP_SIGNALS for number in signals.recv(256))
        with self._changed:
            while self._channel.inbox:
                match message := self._channel.inbox.popleft():
                    case messages.Batch(calls):
                        self._waiting += calls
                        self._began = None
                    case messages.Share(number):
                        self.shares[number] = message
                    case messages.Forget(number):
                        del self.shares[number]
            if self._capture in readable:
                self._forward_output(whole_lines=True)
            if stopping:
                self._leave()
            if self._leaving or (self._began and time.perf_counter() - self._began >= OVERDUE_SECONDS):
                self._report(hand_back=True)
            self._changed.notify()

    def _leave(self) -> None:
        if not self._leaving:
            self._leaving = True
            self._callbacks.start()

    def _forward_output(self, *, whole_lines: bool) -> None:
        if self._capture:
            for message in self._capture.take(whole_lines=whole_lines):
                self._channel.send(message)

    def _report(self, *, hand_back: bool = False, spent: bool = False) -> None:
        unstarted = []
        if hand_back:
            unstarted = [call.id for call in self._waiting]
            self._waiting.clear()
        self._forward_output(whole_lines=not self._replies)
        self._channel.send(messages.Report(self._replies, self._seconds, unstarted, self._leaving, spent))
        self._replies, self._seconds, self._bytes = [], 0, 0


def _catch_signals() -> socket.socket:
    """A handler alone would wait for the main thread, which may be deep in a library's call."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.fileno())
    for number in _STOP_SIGNALS:  # The handler writes too, in case the service takes the descriptor's place.
        signal.signal(number, lambda number, _frame: writer.send(bytes([number])))
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=_release_signals)
    return reader


def _release_signals() -> None:
    """What a service forks must die of a signal as usual, and not make the host leave."""
    signal.set_wakeup_fd(-1)
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _load(ticket: Ticket, host: Host, node: str) -> Callable[[Call], Any]:
    """What runs the calls."""
    if isinstance(ticket.service, Functions) and not sys.version.startswith(f"{ticket.service.python}."):
        raise PackhorseError(f"Functions from Python {ticket.service.python} cannot run on {sys.version.split()[0]}.")
    try:
        os.chdir(ticket.folder)
    except OSError as error:
        problem = f"The client's folder {ticket.folder} cannot be entered on {node}: {error.strerror}."

        def refuse(_call: Call) -> NoReturn:
            raise pickling.Broken(f"{problem} Open the session from a folder that the nodes have.")

        return refuse
    os.environ["PWD"] = ticket.folder
    if isinstance(ticket.service, Functions):
        if ticket.service.seeded:
            os.environ.pop(HASH_SEED_VARIABLE, None)
        return functions.Runner(host.shares)
    service = loading.load(ticket.service)

    def run(call: Call) -> Any:
        arguments, keywords = pickle.loads(call.payload)
        return service(*arguments, **keywords)

    return run


def _exit(status: int) -> NoReturn:
    """Exit without waiting for a call whose reply nobody wants, or for a service's threads."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status)


def main() -> NoReturn:
    try:
        ticket, node = messages.from_line(os.environ.pop(TICKET_VARIABLE), Ticket), os.environ["PACKHORSE_NODE"]
        channel = dialing.reach(ticket, messages.Hello(node, int(os.environ["CCP_TASKINSTANCEID"])))
        capture, most_calls = None, None
        if isinstance(ticket.service, Functions):
            most_calls = ticket.service.calls_per_host
            capture = output.Capture(channel.fileno()) if sys.platform != "win32" else None
        host = Host(channel, node, capture)
        threading.Thread(target=host.listen, args=[_catch_signals()], daemon=True).start()
        run = _load(ticket, host, node)
        if capture:
            capture.begin()
        host.serve(run, most_calls)
    except PackhorseError as error:
        print(error, file=sys.stderr)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    _exit(1)


if __name__ == "__main__":
    main()

"""Passes this command's standard input on to a job's one run, and again to each later attempt.

Nothing is taken from a pipe until the run reads, so a loop round the command keeps its own input.
"""

import fcntl
import os
import select
import socket
import stat
import sys
import tempfile
import termios
import threading
import time
from contextlib import suppress

from packhorse.client.calls import Client
from packhorse.client.stdio.streams import Audience, NodeStreams
from packhorse.model import api
from packhorse.model.errors import PackhorseError, Unavailable
from packhorse.model.protocol.messages import PipedStream
from packhorse.model.protocol.streams import CHUNK_BYTES, FIRST_INPUT_BYTES
from packhorse.model.spec.systems import System
from packhorse.model.spec.values import MAX_INPUT_DATA
from packhorse.system import syscalls

_KEPT_BYTES = 256 * 2**20
"""How much of a pipe's data is kept for a later attempt."""
_NO_LONGER_KEPT = f"Its run had to start again, and only the first {_KEPT_BYTES // 2**20} MiB of piped input are kept."
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 1


class _File:
    """A file that was redirected to standard input. Its position stays where it is."""

    def __init__(self) -> None:
        self._start = os.lseek(0, 0, os.SEEK_CUR)

    def all_if_small(self) -> bytes | None:
        data = os.pread(0, MAX_INPUT_DATA + 1, self._start)
        return data if len(data) <= MAX_INPUT_DATA else None

    def has_data(self) -> bool:
        return bool(os.pread(0, 1, self._start))

    def read(self, offset: int) -> bytes | None:
        return os.pread(0, CHUNK_BYTES, self._start + offset)


class _Pipe:
    """A pipe or a socket."""

    def __init__(self) -> None:
        self._latest, self._size = b"", 0
        self._only_peeked = True
        self._kept, self._kept_size = tempfile.TemporaryFile(buffering=0), 0  # noqa: SIM115

    def all_if_small(self) -> bytes | None:
        if not _events(0) & select.POLLHUP or (size := _waiting()) > MAX_INPUT_DATA:
            return None
        data = _peek(size) if size else b""
        return data if len(data) == size else None

    def has_data(self) -> bool:
        return bool(self._size or _waiting())

    def read(self, offset: int) -> bytes | None:
        """Empty at the end, and None if nothing has come yet. Raises LookupError for what is no longer kept."""
        if offset < self._kept_size:
            return os.pread(self._kept.fileno(), min(CHUNK_BYTES, self._kept_size - offset), offset)
        if offset < self._size - len(self._latest):
            raise LookupError
        if offset == self._size:
            if offset and self._only_peeked:  # The run has read what it was shown.
                self._only_peeked = False
                os.read(0, offset)
            if not _events(0):
                return None
            self._latest = _peek(FIRST_INPUT_BYTES) if self._only_peeked else os.read(0, CHUNK_BYTES)
            if self._kept_size == self._size < _KEPT_BYTES:
                with suppress(OSError):  # Only a later attempt would miss it.
                    self._kept_size += self._kept.write(self._latest)
            self._size += len(self._latest)
        return self._latest[len(self._latest) - (self._size - offset) :]


class PipedInput:
    def __init__(self) -> None:
        mode = os.fstat(0).st_mode
        self.source = _Pipe() if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) else _File()
        self._is_unclaimed = True
        self._lock = threading.Lock()
        self._node: NodeStreams | None = None
        self._waiting = False

    def serve(self, client: Client, job_id: int) -> None:
        """In the background, until the job ends."""
        self._client, self._job_id = client, job_id
        threading.Thread(target=self._follow, args=[client, job_id], daemon=True).start()

    def check_arrival(self, job: api.JobInfo) -> None:
        if self._is_unclaimed and self.source.has_data():
            for name in job.used_nodes:
                if System.WINDOWS.group in self._client.node(name).groups:
                    raise PackhorseError(f"The piped input did not reach {name}, a Windows node. Put it in a file.")

    def take(self, rank: int, offset: int) -> bytes | None:
        self._is_unclaimed = False
        with self._lock:
            try:
                data = self.source.read(offset)
            except LookupError:
                self._client.stop_job(self._job_id, "cancel", api.JobStop(message=_NO_LONGER_KEPT))
                return None
            if data is None and not self._waiting:
                self._waiting = True
                threading.Thread(target=self._await_data, daemon=True).start()
            return data

    def _await_data(self) -> None:
        _events(None)
        with self._lock:
            self._waiting = False
        if self._node:
            self._node.wake()

    def _follow(self, client: Client, job_id: int) -> None:
        served, pause = None, _SHORTEST_PAUSE
        while True:
            try:
                run = next(iter(client.running(job_id)), None)
            except Unavailable:
                run = None
            except PackhorseError:  # The command that we serve meets the same error, and reports it.
                return
            if run and run.attempt and run.attempt != served:
                if self._node:
                    self._node.finish()
                served, purpose = run.attempt, PipedStream(run.attempt.rpartition(".")[0])
                self._node = NodeStreams(client, job_id, purpose, next(iter(run.nodes)), [0], self, Audience())
                self._node.start()
            time.sleep(pause)
            pause = min(pause * 1.3, _LONGEST_PAUSE)


def _events(seconds: float | None) -> int:
    poll = select.poll()
    poll.register(0, select.POLLIN)
    return sum(events for _, events in poll.poll(seconds))


def _waiting() -> int:
    return int.from_bytes(fcntl.ioctl(0, termios.FIONREAD, bytes(4)), sys.byteorder)


def _peek(most: int) -> bytes:
    """What waits in standard input, which keeps it."""
    if stat.S_ISSOCK(os.fstat(0).st_mode):
        with socket.socket(fileno=os.dup(0)) as connection:
            return connection.recv(most, socket.MSG_PEEK)
    reader, writer = os.pipe()
    try:
        copied = syscalls.tee(0, writer, most)
        return os.read(reader, copied) if copied else b""
    finally:
        os.close(reader)
        os.close(writer)

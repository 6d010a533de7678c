"""The runner's end of a task's attached streams: pipes or a pseudo-terminal, copied to and from the task's rings."""

import fcntl
import math
import os
import select
import socket
import struct
import termios
from collections.abc import Mapping
from contextlib import suppress

from packhorse.model.protocol.messages import Start
from packhorse.model.protocol.streams import CHUNK_BYTES, COLUMNS_VARIABLE, FROM_MPI, OUTPUTS, ROWS_VARIABLE, TO_MPI
from packhorse.node.posix.duties import Duty
from packhorse.node.posix.stdio.rings import WINDOW_BYTES, Rings
from packhorse.node.refusals import LaunchError

DESCRIPTORS = 4
"""How many it takes from the node manager."""
_END_OF_FILE = b"\x04"


class Attachment(Duty):
    def __init__(self, descriptors: list[int], poll: "select.poll") -> None:
        self._rings, self._emptied = Rings(*descriptors[:3]), descriptors[3]
        self._poll, self.wake_at = poll, 0.0
        self._own: set[int] = set()
        self._watched: dict[int, int] = {}
        self._readers: dict[int, int] = {}
        """By stream."""
        self._unstored: dict[int, bytes] = dict.fromkeys((*OUTPUTS, FROM_MPI), b"")
        """What a full disk has refused."""
        self._writer: int | None = None
        self._terminal: int | None = None
        self._window_size = 0
        self._exchange: tuple[int, ...] = ()

    def open(self, order: Start, variables: Mapping[str, str]) -> dict[int, int]:
        """The task's ends, by stream. They are made as its user, who could not otherwise open /dev/stdout."""
        terminal = order.step and order.step.terminal
        try:
            if terminal:
                self._terminal, theirs = self._keep(os.openpty())
                self._writer, self._readers[1], ends = self._terminal, self._terminal, dict.fromkeys(range(3), theirs)
                with suppress(KeyError, ValueError, struct.error):
                    self._resize(int(variables[ROWS_VARIABLE]), int(variables[COLUMNS_VARIABLE]))
            else:
                ends = {}
                ends[0], self._writer = self._keep(os.pipe())
                for stream in OUTPUTS:
                    self._readers[stream], ends[stream] = self._keep(os.pipe())
        except OSError as error:
            raise LaunchError(f"cannot make its {'terminal' if terminal else 'pipes'}: {error.strerror}.") from None
        for descriptor in (self._writer, *self._readers.values()):
            os.set_blocking(descriptor, False)
        return ends

    def empty_once(self, file: int) -> None:
        """Truncate an output file, unless another rank of the step on this node has."""
        status = os.fstat(file)
        entry = f"<{status.st_dev} {status.st_ino}>".encode()
        fcntl.flock(self._emptied, fcntl.LOCK_EX)
        try:
            with suppress(OSError):  # It is a device or a FIFO.
                if entry not in os.pread(self._emptied, os.fstat(self._emptied).st_size, 0):
                    os.ftruncate(file, 0)
                    os.write(self._emptied, entry)
        finally:
            fcntl.flock(self._emptied, fcntl.LOCK_UN)

    def open_exchange(self) -> int:
        """A socket to srun, for the node's MPI server. It stays open here."""
        if not self._exchange:
            self._exchange = self._keep(tuple(end.detach() for end in socket.socketpair()))
            self._readers[FROM_MPI], self.wake_at = self._exchange[0], 0
            os.set_blocking(self._exchange[0], False)
        return self._exchange[1]

    def tend(self, now: float) -> None:
        """Move what can be moved, and have the runner's poll wait for the chance to move more."""
        rings, self.wake_at = self._rings, math.inf
        rings.silence_bell()
        wanted = {rings.bell: select.POLLIN}
        if self._terminal is not None and (size := rings.window_size.get()) != self._window_size:
            self._window_size = size
            self._resize(*divmod(size, 2**16))
        for stream, reader in self._readers.items():
            if rings.streams[stream].held < WINDOW_BYTES:
                self._store(stream, CHUNK_BYTES)
                if not self._unstored[stream]:
                    wanted[reader] = select.POLLIN
        if self._writer is not None and self._feed(self._writer):
            wanted[self._writer] = wanted.get(self._writer, 0) | select.POLLOUT
        if self._exchange and self._pass_on(TO_MPI, ours := self._exchange[0]):
            wanted[ours] = wanted.get(ours, 0) | select.POLLOUT
        self._watch(wanted)

    def close(self) -> None:
        """Once the task has gone. What it left in its pipes is stored, however far behind the client is."""
        for stream in self._readers:
            while self._store(stream, min(CHUNK_BYTES, self._rings.streams[stream].room)):
                pass
        self._watch({})
        self._rings.close()
        for descriptor in (self._emptied, *self._own):
            os.close(descriptor)

    def _store(self, stream: int, most: int) -> bool:
        with suppress(OSError):  # There is nothing to read, or the disk is full and the task must wait.
            self._unstored[stream] = self._unstored[stream] or os.read(self._readers[stream], most)
            if self._unstored[stream]:
                self._rings.streams[stream].write(self._unstored[stream])
                self._unstored[stream] = b""
                self._rings.notify()
                return True
        return False

    def _pass_on(self, stream: int, writer: int) -> bool:
        """True if more is waiting."""
        ring = self._rings.streams[stream]
        with suppress(OSError):
            if data := ring.read(offset := ring.taken.get(), CHUNK_BYTES):
                ring.taken.set(offset + os.write(writer, data))
                self._rings.notify()
        return bool(ring.held)

    def _feed(self, writer: int) -> bool:
        """True if more input is waiting."""
        ended, waiting = self._rings.input_ended.get(), self._pass_on(0, writer)
        with suppress(OSError):
            if ended and not waiting:
                if writer == self._terminal:
                    os.write(writer, _END_OF_FILE)
                else:
                    self._own.remove(writer)
                    os.close(writer)
                self._writer = None
        return self._writer is not None and bool(waiting or ended)

    def _watch(self, wanted: dict[int, int]) -> None:
        for descriptor in self._watched.keys() - wanted.keys():
            self._poll.unregister(descriptor)
        for descriptor, events in wanted.items() - self._watched.items():
            self._poll.register(descriptor, events)
        self._watched = wanted

    def _resize(self, rows: int, columns: int) -> None:
        assert self._terminal is not None
        fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def _keep(self, pair: tuple[int, ...]) -> tuple[int, ...]:
        """The task's ends stay open here too, so that the runner meets neither SIGPIPE nor an end of file."""
        self._own.update(pair)
        return pair


def take_terminal() -> None:
    """In the task's process, which leads a new process session."""
    with suppress(OSError):  # Its input is a file.
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

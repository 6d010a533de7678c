"""The file in which the attached streams of one task wait, between its runner and the node manager.

It outlasts both, and the task too, so neither a restart nor the task's end loses what the client has yet to see. Each
stream is a ring of fixed size. Each counter has one writer, which moves it only after the data that it counts.
"""

import os
import struct
from contextlib import suppress

WINDOW_BYTES = 256 * 1024
"""A writer waits while a ring holds this much."""
_RING_BYTES = 2 * 2**20
"""There is also room for all that a pipe can hold when its task ends."""
_HEADER_BYTES = 4096
_SLOTS = 0, 2, 4, 10, 12
"""Where the two counters of each stream are."""
_NUMBER = struct.Struct("<Q")


class Counter:
    def __init__(self, file: int, slot: int) -> None:
        self._file, self._position = file, slot * _NUMBER.size

    def get(self) -> int:
        # A read is not atomic against a write, but two that agree saw none.
        previous = None
        while (data := os.pread(self._file, _NUMBER.size, self._position)) != previous:
            previous = data
        return int.from_bytes(data, "little")

    def set(self, value: int) -> None:
        os.pwrite(self._file, _NUMBER.pack(value), self._position)


class Ring:
    def __init__(self, file: int, stream: int) -> None:
        self._file, self._base = file, _HEADER_BYTES + stream * _RING_BYTES
        self.written, self.taken = Counter(file, _SLOTS[stream]), Counter(file, _SLOTS[stream] + 1)

    @property
    def held(self) -> int:
        return self.written.get() - self.taken.get()

    @property
    def room(self) -> int:
        return _RING_BYTES - self.held

    def write(self, data: bytes) -> None:
        """All of it, or none if the disk is full. The caller has seen to the room."""
        offset = self.written.get()
        while data:
            start = offset % _RING_BYTES
            count = os.pwrite(self._file, data[: _RING_BYTES - start], self._base + start)
            offset, data = offset + count, data[count:]
        self.written.set(offset)

    def read(self, offset: int, most: int) -> bytes:
        start = offset % _RING_BYTES
        size = min(most, self.written.get() - offset, _RING_BYTES - start)
        return os.pread(self._file, size, self._base + start) if size > 0 else b""


class Rings:
    """One end's view. The bells are FIFOs, by which each end tells the other to look at the file again."""

    def __init__(self, file: int, own_bell: int, other_bell: int) -> None:
        self._file, self.bell, self._other_bell = file, own_bell, other_bell
        self.streams = [Ring(file, stream) for stream in range(len(_SLOTS))]
        self.input_ended = Counter(file, 6)
        self.window_size = Counter(file, 7)
        """65,536 times the rows, plus the columns."""
        self.client_gone = Counter(file, 8)
        """The rest of a piped input will never come."""

    def notify(self) -> None:
        with suppress(BlockingIOError):  # It has been told often enough.
            os.write(self._other_bell, b"!")

    def silence_bell(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.bell, 65536)

    def close(self) -> None:
        for descriptor in (self._file, self.bell, self._other_bell):
            os.close(descriptor)

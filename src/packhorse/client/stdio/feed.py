"""A client's standard input, on its way to the tasks that read it."""

import errno
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterable

from packhorse.model.protocol.streams import CHUNK_BYTES

_AHEAD_BYTES = 4 * CHUNK_BYTES
"""How far it reads beyond the slowest task."""
_BACKGROUND_SECONDS = 0.2


class Feed:
    def __init__(self, source: int, ranks: Iterable[int]) -> None:
        """The other ranks get an empty input."""
        self._source = source
        self._positions = dict.fromkeys(ranks, 0)
        self._data, self._start, self._ended = bytearray(), 0, False
        self._changed = threading.Condition()

    def start(self, announce: Callable[[], None]) -> None:
        """`announce` is called, from another thread, whenever there is more to take."""
        threading.Thread(target=self._read_all, args=[announce], daemon=True).start()

    def take(self, rank: int, offset: int) -> bytes | None:
        """What follows `offset`, before which the rank needs nothing again. Empty at the end, and None for not yet."""
        with self._changed:
            if rank not in self._positions:
                return b""
            if offset > self._positions[rank]:
                self._positions[rank] = offset
                self._changed.notify()
            start = offset - self._start
            return bytes(self._data[start : start + CHUNK_BYTES]) or (b"" if self._ended else None)

    def drop(self, rank: int) -> None:
        with self._changed:
            self._positions.pop(rank, None)
            self._changed.notify()

    def _read_all(self, announce: Callable[[], None]) -> None:
        # In the background of a shell, a read of the terminal then fails, rather than stopping the whole process.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        while not self._ended:
            with self._changed:
                self._changed.wait_for(self._make_room)
                if not self._positions:
                    return
            data = self._read()
            with self._changed:
                self._data += data
                self._ended = not data
            announce()

    def _make_room(self) -> bool:
        slowest = min(self._positions.values(), default=self._start + len(self._data))
        del self._data[: slowest - self._start]
        self._start = slowest
        return len(self._data) < _AHEAD_BYTES

    def _read(self) -> bytes:
        while True:
            try:
                return os.read(self._source, CHUNK_BYTES)
            except BlockingIOError:
                select.select([self._source], [], [])
            except OSError as error:
                if error.errno != errno.EIO or not os.isatty(self._source):
                    return b""
                time.sleep(_BACKGROUND_SECONDS)

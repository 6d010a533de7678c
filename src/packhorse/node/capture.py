"""Keeps one stream of an attempt: both of its ends in memory, and its start, up to a limit, in the work's file."""

import os
import stat
import sys
from contextlib import suppress

from packhorse.model import text
from packhorse.model.protocol.excerpts import EXCERPT_BYTES
from packhorse.model.protocol.gaps import reserve
from packhorse.model.protocol.messages import Captured

PEEK_BYTES = 2 * EXCERPT_BYTES
_UNCHECKED_BYTES = 2**19
"""How much is written between two looks at the disk's free room, and at whether the file has been made read-only."""
_SHORT_BYTES = 16 * 2**20
"""Of each stream, what is kept however little room the disk has, since many a laptop lives that way."""


class Capture:
    def __init__(self, file: int, limit: int) -> None:
        self._file, self._limit = file, limit
        self._start = self.end = b""
        self._size = self._spooled = 0
        self._check_at = PEEK_BYTES

    def feed(self, data: bytes) -> None:
        if self._size < EXCERPT_BYTES:
            self._start = (self._start + data)[:EXCERPT_BYTES]
        self.end = (self.end + data[-PEEK_BYTES:])[-PEEK_BYTES:]
        if self._spooled == self._size < self._limit:
            with suppress(OSError):  # A full disk shortens the copy, and must not harm the task.
                if self._spooled + len(data) <= self._check_at or self._has_room():
                    self._spooled += os.write(self._file, data[: self._limit - self._spooled])
        self._size += len(data)

    def result(self) -> Captured | None:
        excerpt = self.end if self._size <= PEEK_BYTES else self._start + self.end[-EXCERPT_BYTES:]
        disk_full = self._spooled < min(self._size, self._limit)
        return Captured(excerpt, self._size, self._spooled, disk_full) if self._size else None

    def _has_room(self) -> bool:
        self._check_at = self._spooled + _UNCHECKED_BYTES
        if not os.fstat(self._file).st_mode & stat.S_IWUSR:  # The node holds all that it may.
            self._limit = self._spooled
            return False
        if self._spooled < _SHORT_BYTES:
            return True
        free, total = _room(self._file)
        return free >= reserve(total)


def _room(file: int) -> tuple[int, int]:
    """The free bytes of a file's disk, and all of them."""
    if sys.platform == "win32":
        import msvcrt
        import shutil

        import pywintypes
        import win32file

        try:
            path = win32file.GetFinalPathNameByHandle(msvcrt.get_osfhandle(file), 0)
        except pywintypes.error as error:
            raise OSError(error.strerror) from None
        usage = shutil.disk_usage(os.path.dirname(path))
        return usage.free, usage.total
    disk = os.fstatvfs(file)
    return disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize


def latest_output(captures: list[Capture], files: list[str]) -> bytes:
    """The ends of an attempt's streams, whether they are captured or go to files."""
    ends = [capture.end for capture in captures] + [_end_of_file(text.to_bytes(path)) for path in dict.fromkeys(files)]
    ends = [end for end in ends if end]
    return b"".join(end[-PEEK_BYTES // len(ends) :] for end in ends)


def _end_of_file(path: bytes) -> bytes:
    with suppress(OSError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            with open(path, "rb") as file:
                file.seek(max(0, status.st_size - PEEK_BYTES))
                return file.read(PEEK_BYTES)
    return b""

"""Finds damage in SQLite's write-ahead log. SQLite takes any bad frame for the end, and silently drops the rest."""

import struct
from pathlib import Path

_HEADER = struct.Struct(">I4xI4x8sII")  # Magic, page size, salt, checksum.
_FRAME = struct.Struct(">4xI8sII")  # Not zero if it ends a transaction, salt, checksum. The page follows.
_BYTE_ORDERS = {0x377F0682: "<", 0x377F0683: ">"}


def damage_in(path: Path) -> int | None:
    """Where the log is damaged, in bytes, if commits that were acknowledged lie beyond. A torn tail is not damage."""
    if not path.is_file() or path.stat().st_size <= _HEADER.size:
        return None
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        magic, page_size, salt, *previous = _HEADER.unpack(header)
        order = _BYTE_ORDERS.get(magic)
        if order is None or _checksum(header[:24], [0, 0], order) != previous:
            return 0  # The header is synced before any frame is written.
        first_bad, after_commit = None, False
        while len(frame := file.read(_FRAME.size + page_size)) == _FRAME.size + page_size:
            commit, frame_salt, *stored = _FRAME.unpack_from(frame)
            sound = frame_salt == salt and _checksum(frame[:8] + frame[_FRAME.size :], previous, order) == stored
            if first_bad is None and not sound:
                first_bad = file.tell() - len(frame)
            elif first_bad is not None and sound and after_commit:
                return first_bad  # A transaction begins only once the one before it is wholly on disk.
            previous, after_commit = stored, frame_salt == salt and commit != 0
    return None


def _checksum(data: bytes, start: list[int], order: str) -> list[int]:
    first, second = start
    for even, odd in struct.iter_unpack(f"{order}II", data):
        first = (first + even + second) & 0xFFFFFFFF
        second = (second + odd + first) & 0xFFFFFFFF
    return [first, second]

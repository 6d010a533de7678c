"""Why a part of a captured stream cannot be had."""

from enum import Enum


class Gap(Enum):
    LIMIT = "limit"
    DISK_FULL = "disk full"
    DELETED = "deleted"
    UNREACHABLE = "unreachable"
    NODE_GONE = "node gone"
    RERUN = "rerun"


class GapError(Exception):
    """Raised by a source of output once it has given all that it has before the gap."""

    def __init__(self, gap: Gap) -> None:
        self.gap = gap


def reserve(disk_bytes: int) -> int:
    """The room that captured output leaves free, so that a task that never stops printing cannot fill a disk."""
    return min(2**30, disk_bytes // 20)

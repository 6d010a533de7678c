"""Calls of Linux that `os` lacks in a Python that was built for old systems, as conda's is."""

import ctypes
import os

_MFD_CLOEXEC = 1
_SYS_PIDFD_OPEN = 434  # glibc has had a function for it only since 2.36.
_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def tee(source: int, sink: int, most: int) -> int:
    """Copy from one pipe to another, and leave the data in the first. No Python has this one."""
    return _checked(_libc.tee(source, sink, ctypes.c_size_t(most), 0))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result

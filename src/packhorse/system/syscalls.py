"""Calls of Linux that `os` lacks in a Python that was built for old systems, as conda's is."""

import ctypes
import errno
import os

_MFD_CLOEXEC = 1
_SYS_PIDFD_OPEN = 434  # glibc has had a function for it only since 2.36.
_SYS_BPF = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}
_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def tee(source: int, sink: int, most: int) -> int:
    """Copy from one pipe to another, and leave the data in the first. No Python has this one."""
    return _checked(_libc.tee(source, sink, ctypes.c_size_t(most), 0))


def bpf(command: int, attributes: bytes) -> int:
    if (number := _SYS_BPF.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    padded = attributes.ljust(128, b"\0")
    return _checked(_libc.syscall(ctypes.c_long(number), ctypes.c_long(command), padded, ctypes.c_long(len(padded))))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result

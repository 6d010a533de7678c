"""Creates a process inside a job object, with no handles but its streams. pywin32 can ask for neither."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, wintypes

import win32con
from msgspec import Struct

from packhorse.node.windows.logon import Logon
from packhorse.system.acls import Handle, owned

_HANDLE_LIST, _JOB_LIST = 0x20002, 0x2000D
_EXTENDED_STARTUPINFO_PRESENT = 0x80000

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_advapi = ctypes.WinDLL("advapi32", use_last_error=True)


class _StartupInfoEx(ctypes.Structure):
    _fields_ = (
        ("size", wintypes.DWORD),
        ("reserved", wintypes.LPWSTR),
        ("desktop", wintypes.LPWSTR),
        ("title", wintypes.LPWSTR),
        ("geometry", wintypes.DWORD * 7),
        ("flags", wintypes.DWORD),
        ("show", wintypes.WORD),
        ("runtime_size", wintypes.WORD),
        ("runtime", ctypes.c_void_p),
        ("streams", wintypes.HANDLE * 3),
        ("attributes", ctypes.c_void_p),
    )


class _ProcessInformation(ctypes.Structure):
    _fields_ = (("process", wintypes.HANDLE), ("thread", wintypes.HANDLE), ("ids", wintypes.DWORD * 2))


class Suspended(Struct):
    process: Handle
    thread: Handle


def spawn(
    logon: Logon, job: Handle, line: str, block: str, folder: str, streams: Sequence[int], flags: int
) -> Suspended:
    """`streams` are three inheritable handles, or none. Born in the job, it cannot be missed if the manager dies."""
    startup, made = _StartupInfoEx(ctypes.sizeof(_StartupInfoEx)), _ProcessInformation()
    if logon.token is not None:  # With an empty name, the logon gets a window station of its own.
        startup.desktop = r"winsta0\default" if logon.attached else ""
    lists = {_JOB_LIST: [int(job)]}
    if streams:
        startup.flags, startup.streams[:] = win32con.STARTF_USESTDHANDLES, streams
        lists[_HANDLE_LIST] = list(streams)
    flags |= win32con.CREATE_SUSPENDED | win32con.CREATE_UNICODE_ENVIRONMENT | _EXTENDED_STARTUPINFO_PRESENT
    with _attributes(lists) as startup.attributes, logon.impersonated():
        arguments = (
            None, ctypes.create_unicode_buffer(line), None, None, bool(streams), flags,
            ctypes.create_unicode_buffer(block), folder, byref(startup), byref(made),
        )  # fmt: skip
        if logon.token is None:
            check(_kernel.CreateProcessW(*arguments))
        else:
            check(_advapi.CreateProcessAsUserW(wintypes.HANDLE(int(logon.token)), *arguments))
    return Suspended(owned(made.process), owned(made.thread))


def check(succeeded: int) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())


@contextmanager
def _attributes(lists: dict[int, list[int]]) -> Iterator[int]:
    size = ctypes.c_size_t()
    _kernel.InitializeProcThreadAttributeList(None, len(lists), 0, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    check(_kernel.InitializeProcThreadAttributeList(buffer, len(lists), 0, byref(size)))
    arrays = {kind: (wintypes.HANDLE * len(handles))(*handles) for kind, handles in lists.items()}
    try:
        for kind, array in arrays.items():
            length = ctypes.c_size_t(ctypes.sizeof(array))
            check(_kernel.UpdateProcThreadAttribute(buffer, 0, ctypes.c_size_t(kind), array, length, None, None))
        yield ctypes.addressof(buffer)
    finally:
        _kernel.DeleteProcThreadAttributeList(buffer)

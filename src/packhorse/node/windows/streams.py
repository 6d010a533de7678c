"""The files and pipes that become a program's streams."""

import msvcrt
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import ntsecuritycon
import win32con
import win32file

from packhorse.system.acls import Handle

_DRAIN_SECONDS = 10
_SHARED = win32con.FILE_SHARE_READ | win32con.FILE_SHARE_WRITE | win32con.FILE_SHARE_DELETE
_APPEND_ONLY = ntsecuritycon.FILE_GENERIC_WRITE & ~ntsecuritycon.FILE_WRITE_DATA


@contextmanager
def pipe(sink: Callable[[bytes], None]) -> Iterator[int]:
    """The end to write to. After the block, `sink` has been given all of it, and is not called again."""
    reader, writer = os.pipe()
    lock, wanted = threading.Lock(), True

    def pump() -> None:
        with suppress(OSError), open(reader, "rb", buffering=0) as file:
            while data := file.read(65536):
                with lock:
                    if wanted:
                        sink(data)

    thread = threading.Thread(target=pump, daemon=True)
    thread.start()
    try:
        yield writer
    finally:
        os.close(writer)
        thread.join(_DRAIN_SECONDS)  # The task may have handed its end to a process outside its job.
        with lock:
            wanted = False


@contextmanager
def opened(path: str, *, write: bool = False, append: bool = False) -> Iterator[int]:
    """Python's own append mode is a matter of its C library, and would not bind a program that inherits the file."""
    access = win32con.GENERIC_READ if not write else _APPEND_ONLY if append else win32con.GENERIC_WRITE
    how = win32con.OPEN_EXISTING if not write else win32con.OPEN_ALWAYS if append else win32con.CREATE_ALWAYS
    access |= ntsecuritycon.FILE_READ_ATTRIBUTES
    handle: Handle = win32file.CreateFile(path, access, _SHARED, None, how, 0, None)
    descriptor = msvcrt.open_osfhandle(handle.Detach(), os.O_NOINHERIT)
    try:
        yield descriptor
    finally:
        os.close(descriptor)

"""Windows has no file modes, so what must be private there gets an access list that inherits nothing."""

import ctypes
import msvcrt
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import ntsecuritycon
import pywintypes
import win32api
import win32con
import win32file
import win32security

SYSTEM, ADMINISTRATORS, USERS = "S-1-5-18", "S-1-5-32-544", "S-1-5-32-545"

Handle = Any
"""A handle, which is closed when it is dropped. pywin32's stubs give it several types that do not mix."""

_READ_ONLY = ntsecuritycon.FILE_GENERIC_READ | ntsecuritycon.FILE_GENERIC_EXECUTE


def owned(handle: int | None) -> Handle:
    """Takes over one that came through ctypes."""
    return pywintypes.HANDLE(handle or 0)  # type: ignore[call-arg]


def user_of(token: Handle) -> str:
    return win32security.ConvertSidToStringSid(win32security.GetTokenInformation(token, win32security.TokenUser)[0])


def own_token() -> Handle:
    access = win32security.TOKEN_QUERY | win32security.TOKEN_DUPLICATE | win32security.TOKEN_IMPERSONATE
    return win32security.OpenProcessToken(win32api.GetCurrentProcess(), access)


@cache
def own_sid() -> str:
    return user_of(own_token())


def is_administrator() -> bool:
    return bool(ctypes.windll.shell32.IsUserAnAdmin())


def create_file(path: Path) -> int:
    """The descriptor of a new file, which only this account and the administrators have ever been able to open."""
    with _as_os_error(path):
        security = _security(f"(A;;FA;;;{own_sid()})", inherited="")
        handle: Handle = win32file.CreateFile(
            str(path), win32con.GENERIC_WRITE, 0, security, win32con.CREATE_NEW, 0, None
        )
    return msvcrt.open_osfhandle(handle.Detach(), os.O_WRONLY | os.O_NOINHERIT)


def create_folder(path: Path, reader: str = "", writer: str = "") -> None:
    """What is made in it gets the same list. An administrator is not named, or a service could not trust the folder."""
    entries = "" if is_administrator() else f"(A;OICI;FA;;;{own_sid()})"
    if reader:
        entries += f"(A;OICI;{_READ_ONLY:#x};;;{reader})"
    if writer:  # Of the files in it, and not of the folder itself, which could otherwise become a junction.
        entries += f"(A;;{_READ_ONLY | ntsecuritycon.FILE_ADD_FILE:#x};;;{writer})(A;OIIO;FA;;;{writer})"
    with _as_os_error(path):
        win32file.CreateDirectory(str(path), _security(entries, inherited="OICI"))


def others_can_write(path: Path) -> bool:
    """Any user may make a folder in ProgramData, so one that is found there proves nothing."""
    trusted = {SYSTEM, ADMINISTRATORS, own_sid()}
    with _as_os_error(path):
        wanted = win32security.OWNER_SECURITY_INFORMATION | win32security.DACL_SECURITY_INFORMATION
        security = win32security.GetFileSecurity(str(path), wanted)
    if (entries := security.GetSecurityDescriptorDacl()) is None:
        return True
    writers = [security.GetSecurityDescriptorOwner()]
    for (kind, _), rights, *_, sid in map(entries.GetAce, range(entries.GetAceCount())):
        harmless = _READ_ONLY | win32con.GENERIC_READ | win32con.GENERIC_EXECUTE
        if kind == win32security.ACCESS_ALLOWED_ACE_TYPE and rights & ~harmless:
            writers.append(sid)
    return not trusted.issuperset(map(win32security.ConvertSidToStringSid, writers))


def _security(entries: str, inherited: str) -> Any:
    text = f"D:P(A;{inherited};FA;;;{SYSTEM})(A;{inherited};FA;;;{ADMINISTRATORS}){entries}"
    security = win32security.SECURITY_ATTRIBUTES()
    security.bInheritHandle = False
    security.SECURITY_DESCRIPTOR = win32security.ConvertStringSecurityDescriptorToSecurityDescriptor(
        text, win32security.SDDL_REVISION_1
    )
    return security


@contextmanager
def _as_os_error(path: Path) -> Iterator[None]:
    try:
        yield
    except pywintypes.error as error:
        raise OSError(None, error.strerror, str(path), error.winerror) from None

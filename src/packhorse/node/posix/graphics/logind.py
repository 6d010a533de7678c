"""The graphical sessions that logind knows, through libsystemd's sd-login, which only reads files in memory."""

import ctypes
import os
import pwd
from contextlib import suppress
from functools import cache

from msgspec import Struct

from packhorse.model import text
from packhorse.model.spec.desktops import Seat, Session

_RUNNING = "/run/systemd/seats"
"""By systemd's own advice, logind is in use where this exists."""
_GRAPHICAL = ("x11", "wayland", "mir")
_libc = ctypes.CDLL(None)


class Login(Struct, frozen=True):
    id: str
    seat: Seat
    uid: int
    display: str
    wayland: bool

    @property
    def user(self) -> str:
        """This may wait for a name service."""
        with suppress(KeyError):
            return text.escape(pwd.getpwuid(self.uid).pw_name)
        return str(self.uid)

    def describe(self) -> Session:
        return Session(seat=self.seat, user=self.user, id=self.id, display=self.display)


class Monitor:
    """A descriptor that turns readable when a session changes. Raises OSError if there is no logind."""

    def __init__(self) -> None:
        library, self._handle = _library(), ctypes.c_void_p()
        if library is None or library.sd_login_monitor_new(b"session", ctypes.byref(self._handle)) < 0:
            raise OSError("logind cannot be watched")
        self._library = library
        self.descriptor: int = library.sd_login_monitor_get_fd(self._handle)

    def flush(self) -> None:
        self._library.sd_login_monitor_flush(self._handle)

    def close(self) -> None:
        self._library.sd_login_monitor_unref(self._handle)


def logins() -> list[Login]:
    """The console first, and then the remote sessions from the oldest."""
    library, names = _library(), ctypes.POINTER(ctypes.c_void_p)()
    if library is None:
        return []
    count = library.sd_get_sessions(ctypes.byref(names))
    ids = [_take(ctypes.c_void_p(names[index])) for index in range(count)]
    _libc.free(names)
    found = filter(None, (_login(library, each) for each in ids))
    return sorted(found, key=lambda login: (login.seat is not Seat.CONSOLE, len(login.id), login.id))


def _login(library: ctypes.CDLL, session: str) -> Login | None:
    name, uid = session.encode(), ctypes.c_uint32()

    def get(field: str) -> str:
        value = ctypes.c_void_p()
        return _take(value) if getattr(library, f"sd_session_get_{field}")(name, ctypes.byref(value)) >= 0 else ""

    kind, seat = get("type"), get("seat")
    # A login screen is a session too, of the class `greeter`, and one that is closing has lost its display.
    if kind not in _GRAPHICAL or not get("class").startswith("user") or get("state") == "closing":
        return None
    if library.sd_session_get_uid(name, ctypes.byref(uid)) < 0:
        return None
    remote = not seat or library.sd_session_is_remote(name) > 0  # Not every server tells PAM of its far end.
    if not remote and (seat != "seat0" or library.sd_session_is_active(name) <= 0):
        return None
    return Login(session, Seat.REMOTE if remote else Seat.CONSOLE, uid.value, get("display")[:256], kind == "wayland")


def _take(string: ctypes.c_void_p) -> str:
    try:
        return ctypes.string_at(string).decode(errors="replace")
    finally:
        _libc.free(string)


def _library() -> ctypes.CDLL | None:
    return _load() if os.path.isdir(_RUNNING) else None


@cache
def _load() -> ctypes.CDLL | None:
    with suppress(OSError):
        return ctypes.CDLL("libsystemd.so.0")
    return None

"""Who is logged on, as the Terminal Services API tells it."""

from contextlib import suppress

import win32ts

from packhorse.model.spec.desktops import Desktop, Seat, Session
from packhorse.node.windows.errors import FAILURES

_HERE = win32ts.WTS_CURRENT_SERVER_HANDLE
_NO_CONSOLE = (0xFFFFFFFF, -1)


def logged_on() -> list[Session]:
    """A locked or disconnected graphical session counts, since its programs run on."""
    console = win32ts.WTSGetActiveConsoleSessionId()
    seats = {} if console in _NO_CONSOLE else {console: Seat.CONSOLE}
    with suppress(*FAILURES):  # Early in a boot, the service that knows them has yet to start.
        for entry in win32ts.WTSEnumerateSessions(_HERE):
            if entry["State"] in (win32ts.WTSActive, win32ts.WTSDisconnected):
                seats.setdefault(entry["SessionId"], Seat.REMOTE)
    found = []
    for number, seat in seats.items():
        with suppress(*FAILURES):  # It has just ended, or this account may not ask about it.
            if user := win32ts.WTSQuerySessionInformation(_HERE, number, win32ts.WTSUserName):
                found.append(Session(seat=seat, user=user.lower(), id=str(number)))
    return found


def desktops() -> tuple[Desktop, ...]:
    return tuple(dict.fromkeys(Desktop(session.seat, session.user) for session in logged_on()))

"""Attaches a task to a graphical session. This runs as the task's user, and so can read no other user's secrets."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from packhorse.model import text
from packhorse.model.spec.desktops import SESSION_VARIABLES, Seat, Wish
from packhorse.node.environment import ATTEMPT_VARIABLE, Account
from packhorse.node.posix.graphics import console, logind
from packhorse.node.posix.graphics.logind import Login
from packhorse.node.posix.process import processes
from packhorse.node.refusals import SESSION_WORDS, LaunchError, no_session


def attach(wishes: Sequence[Wish], user: Account, own_console: str) -> dict[str, str]:
    """The variables of the first session that there is. Without one there are none, unless a wish insists."""
    if wishes[0].creates:
        return _runtime_folder() | console.wait(own_console)
    logins = logind.logins()
    own = [login for login in logins if login.uid == os.getuid()]
    for login in (login for wish in wishes for login in own if login.seat is wish.seat):
        if found := _variables(login, user.home, alone=len(own) == 1):
            return _runtime_folder() | found
    if insisting := next((wish for wish in wishes if wish.insists), None):
        raise _refusal(insisting.seat, user.name, logins)
    return {}


def _refusal(seat: Seat, user: str, logins: list[Login]) -> LaunchError:
    (variable, session), there = SESSION_WORDS[seat], [login for login in logins if login.seat is seat]
    if any(login.uid == os.getuid() for login in there):
        return LaunchError(f"{variable} is TRUE, but the display of {user}'s {session} cannot be found.")
    return no_session(seat, user, [login.user for login in there])


def _variables(login: Login, home: str, *, alone: bool) -> dict[str, str]:
    """logind knows no authority file, and often no display. The programs of the session know both."""
    inside, beside = [], []
    for groups, seen in _own_programs():
        if login.display and not login.wayland and _server(seen.get("DISPLAY", "")) != _server(login.display):
            continue
        if f"/session-{login.id}.scope" in groups:
            inside.append(seen)
        elif f"/user@{login.uid}.service" in groups and (alone or login.display):
            beside.append(seen)  # GNOME and KDE start their programs there, outside of any session.
    needed = "WAYLAND_DISPLAY" if login.wayland else "DISPLAY"
    candidates = [seen for seen in (*inside, *beside) if seen.get(needed)]
    # The oldest, since a later program may have been given a display of its own. It may predate the authority file.
    first = candidates[0] if candidates else {"DISPLAY": login.display} if login.display else {}
    alike = (seen for seen in candidates if seen[needed] == first[needed] and seen.get("XAUTHORITY"))
    found = {name: value for name, value in next(alike, first).items() if name in SESSION_VARIABLES and value}
    if "DISPLAY" in found:
        found.setdefault("XAUTHORITY", f"{home}/.Xauthority")
    return found


def _server(display: str) -> str:
    return display.rpartition(":")[2].partition(".")[0]


def _own_programs() -> Iterator[tuple[str, dict[str, str]]]:
    """The cgroups and the variables of this user's processes, from the oldest. Tasks are left out."""
    for pid in processes.owned_by(os.getuid()):
        with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file, open(f"/proc/{pid}/cgroup", "rb") as groups:
            pairs = (entry.partition("=") for entry in text.from_bytes(file.read()).split("\0"))
            if ATTEMPT_VARIABLE not in (seen := {name: value for name, _, value in pairs}):
                yield text.from_bytes(groups.read()), seen


def _runtime_folder() -> dict[str, str]:
    with suppress(OSError):
        if os.stat(folder := f"/run/user/{os.getuid()}").st_uid == os.getuid():
            return {"XDG_RUNTIME_DIR": folder}
    return {}

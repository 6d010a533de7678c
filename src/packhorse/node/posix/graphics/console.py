"""The display server that a node runs for HPC_CREATECONSOLE.

It has two files, which the node manager makes for its user and removes at its end. One holds the cookie. The server
itself writes its display's number to the other once it is ready, so a task needs no node manager to learn of that.
"""

import math
import os
import re
import time
from contextlib import suppress
from functools import partial

from packhorse.model import text
from packhorse.model.protocol import x11
from packhorse.model.protocol.hooks import Hook
from packhorse.model.spec.desktops import Seat
from packhorse.node import endings
from packhorse.node.posix.graphics import logind
from packhorse.node.posix.hooks import scripts
from packhorse.node.posix.process.child import Journal
from packhorse.node.refusals import LaunchError

AUTHORITY = ".authority"
"""After the path of the file with the number, this names the one with the cookie."""

_SOCKETS = "/tmp/.X11-unix"
_START_SECONDS = 60
_LOOK_INTERVAL = 0.02


def new_authority() -> bytes:
    """One entry for any display, since the server reads it before it has chosen its number."""
    return x11.Authority(x11.WILD, b"", b"", x11.COOKIE_SCHEME, os.urandom(16)).encode()


def make_socket_folder() -> None:
    """An X server that is not root's will not."""
    if not os.getuid():
        with suppress(OSError):
            os.mkdir(_SOCKETS, 0o1777)
            os.chmod(_SOCKETS, 0o1777)


def serve(line: str, path: str, variables: dict[bytes, bytes], journal: Journal) -> int:
    """In a child of the runner, as the user, until the server ends."""
    return journal.record(Hook.CONSOLE, text.unescape(line), partial(_run, line, path, variables)).exit_code


def _run(line: str, path: str, variables: dict[bytes, bytes]) -> endings.Ending:
    for login in logind.logins():
        if login.seat is Seat.CONSOLE and login.uid != os.getuid():
            return endings.Ending(1, f"{login.user} is logged in at the console, and a node has only one")
    number = os.open(path := text.unescape(path), os.O_WRONLY | os.O_TRUNC)
    os.set_inheritable(number, True)
    options = "-displayfd", str(number), "-auth", path + AUTHORITY, "-nolisten", "tcp", "-noreset"
    return scripts.run(["/bin/sh", "-c", f'{text.unescape(line)} "$@"', "sh", *options], variables, math.inf)


def display(path: str) -> str:
    """Empty unless the server is ready. Its user can write anything to the file."""
    with suppress(OSError), open(text.to_bytes(path), "rb") as file:
        if number := re.fullmatch(rb"(\d{1,5})\n", file.read(16)):
            return f":{int(number[1])}"
    return ""


def wait(path: str) -> dict[str, str]:
    """The variables that lead to the console. If its server fails, the head stops the task and has the reason."""
    deadline = time.monotonic() + _START_SECONDS
    while not (found := display(path)):
        if time.monotonic() > deadline:
            raise LaunchError(f"its console was not ready in {_START_SECONDS} s. See the parameter ConsoleCommand.")
        time.sleep(_LOOK_INTERVAL)
    return {"DISPLAY": found, "XAUTHORITY": path + AUTHORITY}

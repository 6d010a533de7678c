"""The loopback ports of forwarded displays.

Whoever listened on a job's port would be shown its cookie and could drive its programs. So the job's runners hold the
port too, which keeps it while the node manager restarts. Linux shares a port only between sockets of one user.
"""

import os
import socket
from contextlib import ExitStack, suppress

from msgspec import Struct

from packhorse.model.protocol import x11

ADDRESS = "127.0.0.1"
"""Never `localhost`, which a client may try first at ::1, where anyone can listen."""


class ForwardedDisplay(Struct, frozen=True):
    port: int
    authority: str
    """The file that holds the cookie."""
    cookie: bytes

    @property
    def variables(self) -> dict[str, str]:
        return {"DISPLAY": f"127.0.0.1:{self.port - x11.FIRST_PORT}.0", "XAUTHORITY": self.authority}


def listen(port: int, uid: int) -> socket.socket:
    """Port 0 takes one that nobody has, not even another job of the same user."""
    with ExitStack() as undo:
        listener = undo.enter_context(socket.socket())
        os.fchown(listener.fileno(), uid, -1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, bool(port))
        listener.bind((ADDRESS, port))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        undo.pop_all()
    return listener


class Hold:
    """Keeps the port for as long as it is referred to. It does not listen, so it is given no connection."""

    def __init__(self, port: int) -> None:
        self._socket = socket.socket()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        with suppress(OSError):  # The node manager has it all the same.
            self._socket.bind((ADDRESS, port))

    def __del__(self) -> None:
        self._socket.close()

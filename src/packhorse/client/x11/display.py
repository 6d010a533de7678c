"""The user's own X11 display. Its cookie is shown to its server, and to nothing else."""

import os
import re
import socket
import struct
from contextlib import ExitStack, suppress
from pathlib import Path

from packhorse.model.errors import InvalidRequest
from packhorse.model.protocol import x11
from packhorse.model.text import only_printable
from packhorse.system.host_names import host_name

_NAME = re.compile(r"(?:(?:tcp|inet6?)/)?(?:\[(.+)\]|(.*)):([0-9]{1,5})(?:\.[0-9]+)?")
_SOCKET = "/tmp/.X11-unix/X{}"
_PATIENCE_SECONDS = 10
_PROBE = x11.Greeting("<", 11, 0, 0, 0)
_ACCEPTED, _LISTENING = b"\x01", "0A"


class Display:
    def __init__(self, name: str) -> None:
        """Raises InvalidRequest unless the display lets this user in."""
        found = _NAME.fullmatch(name)
        if found is None or int(found[3]) + x11.FIRST_PORT > 65535:
            raise InvalidRequest(f"Cannot forward X11: {name[:100]!a} is not the name of a display.")
        self.name, self._number = name, int(found[3])
        self._host = "" if found[2] in ("unix", "unix/") else found[1] or found[2]
        self._authority = Path(os.environ.get("XAUTHORITY") or os.path.expanduser("~/.Xauthority")).absolute()
        self._owners: set[int] | None = None
        try:
            with self.connect(_PROBE) as server, server.makefile("rb") as answer:
                server.settimeout(_PATIENCE_SECONDS)
                header = answer.read(8)
                reason = b"" if header[:1] == _ACCEPTED else answer.read(int.from_bytes(header[1:2]))
        except UnicodeError:  # The resolver's way to refuse a malformed host name.
            raise InvalidRequest(f"Cannot forward X11: {name[:100]!a} is not the name of a display.") from None
        except OSError as error:
            raise InvalidRequest(
                f"Cannot forward X11: cannot open the display {name}: {error.strerror or error}."
            ) from None
        if header[:1] != _ACCEPTED:
            said = only_printable(reason.decode(errors="replace")) or "no reason was given"
            raise InvalidRequest(f"Cannot forward X11: the display {name} refused you: {said}.")

    @classmethod
    def from_environment(cls) -> "Display":
        if not (name := os.environ.get("DISPLAY")):
            raise InvalidRequest(
                "Cannot forward X11: no DISPLAY variable is set. Submit from a desktop, or log in with `ssh -X`."
            )
        return cls(name)

    @classmethod
    def from_xauth_name(cls, name: str) -> "Display":
        """`host/unix:N`, as `xauth list` shows both a local display and one that ssh forwards."""
        if not (found := re.fullmatch(r"([^/]*)/unix:([0-9]{1,5})(?:\.[0-9]+)?", name)):
            raise InvalidRequest(f"Cannot forward X11: {name[:100]!a} is not of the form host/unix:N.")
        if found[1].partition(".")[0].lower() not in ("", "localhost", host_name()):
            raise InvalidRequest(f"Cannot forward X11: the display {name} is not on this machine. Submit from there.")
        number = int(found[2])
        if re.fullmatch(rf"(unix|localhost|127\.0\.0\.1)?:{number}(\.[0-9]+)?", os.environ.get("DISPLAY", "")):
            return cls.from_environment()
        with suppress(OSError):
            if os.lstat(_SOCKET.format(number)).st_uid in (0, os.getuid()):
                return cls(f":{number}")
        return cls(f"127.0.0.1:{number}")

    def connect(self, greeting: x11.Greeting) -> socket.socket:
        """A connection on which the server has been greeted. Raises OSError."""
        with ExitStack() as undo:
            server = undo.enter_context(self._dial())
            # Once the user has logged out, the display's number is free for anyone to take.
            owners = _owners(server)
            if self._owners is not None and not owners <= self._owners:
                raise OSError("another user has its number now")
            self._owners = self._owners or owners
            server.sendall(greeting.showing(self._cookie(server)))
            server.settimeout(None)
            undo.pop_all()
        return server

    def _dial(self) -> socket.socket:
        if self._host:
            server = socket.create_connection((self._host, x11.FIRST_PORT + self._number), _PATIENCE_SECONDS)
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return server
        try:
            return _dial_unix(_SOCKET.format(self._number))
        except OSError:
            return _dial_unix("\0" + _SOCKET.format(self._number))

    def _cookie(self, server: socket.socket) -> bytes:
        """Empty if there is none, which a server may allow."""
        if _is_local(server):
            place = x11.LOCAL, os.fsencode(os.uname().nodename)
        else:
            family = x11.INTERNET if server.family == socket.AF_INET else x11.INTERNET6
            place = family, socket.inet_pton(server.family, server.getpeername()[0].partition("%")[0])
        with suppress(OSError):
            for entry in x11.authorities(self._authority.read_bytes()):
                here = entry.family == x11.WILD or (entry.family, entry.address) == place
                if here and entry.display in (b"", b"%d" % self._number) and entry.scheme == x11.COOKIE_SCHEME:
                    return entry.cookie
        return b""


def _dial_unix(path: str) -> socket.socket:
    with ExitStack() as undo:
        server = undo.enter_context(socket.socket(socket.AF_UNIX))
        server.settimeout(_PATIENCE_SECONDS)
        server.connect(path)
        undo.pop_all()
    return server


def _is_local(server: socket.socket) -> bool:
    return server.family == socket.AF_UNIX or server.getpeername()[0] in ("127.0.0.1", "::1")


def _owners(server: socket.socket) -> set[int]:
    """The users who may be at the other end, if that is on this machine."""
    if server.family == socket.AF_UNIX:
        return {struct.unpack("iII", server.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]}
    if not _is_local(server):
        return set()
    owners, port = set(), f":{server.getpeername()[1]:04X}"
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/net/{table}") as rows:
            owners |= {int(row[7]) for row in map(str.split, rows) if row[3] == _LISTENING and row[1].endswith(port)}
    return owners

"""Finds the head that a command means, and opens connections to it."""

import os
import re
import socket
from typing import Protocol

from packhorse.client.home import Home, host_name
from packhorse.model.errors import InvalidRequest, Unavailable

_CONNECT_SECONDS = 10


class Endpoint(Protocol):
    description: str
    headers: dict[str, str]

    def open(self) -> socket.socket:
        """Raises OSError if the head may yet come back, and Unavailable if trying again is pointless."""


class LocalEndpoint:
    """The personal cluster."""

    def __init__(self, home: Home, *, may_start: bool) -> None:
        self.description = f"the personal cluster in {home.root}"
        self.headers = {"Host": "localhost"}
        self._home, self._may_start = home, may_start
        self._first = True

    def open(self) -> socket.socket:
        first, self._first = self._first, False
        try:
            if not (first and self._may_start and os.path.exists(self._home.starting)):
                return self._connect()
        except (FileNotFoundError, ConnectionRefusedError, NotADirectoryError):
            if first and not self._may_start:
                raise Unavailable(f"Cannot reach {self.description}: it is not running. Try `packhorse up`.") from None
        if self._may_start:
            from packhorse.client import personal

            # A command that was already waiting mends a crash, but does not undo `packhorse down`.
            personal.start(self._home, announce=first, unless_stopped=not first)
        return self._connect()

    def _connect(self) -> socket.socket:
        path, folder = self._home.open_socket_path()
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(path)
        except OSError:
            connection.close()
            raise
        finally:
            os.close(folder)
        return connection


class RemoteEndpoint:
    def __init__(self, host: str, port: int, token: str) -> None:
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self.description = f"the head at {address}"
        if not re.fullmatch("[!-~]*", token):
            raise InvalidRequest("That is not a Packhorse token. `packhorse token create USER` makes one on the head.")
        self.headers = {"Host": address, "Authorization": f"Bearer {token}"}
        self._address = host, port
        self._reached = False

    def open(self) -> socket.socket:
        import ssl

        try:
            context = ssl.create_default_context(cafile=os.environ.get("PACKHORSE_CA_FILE") or None)
        except OSError as error:
            raise Unavailable(f"Cannot read the certificate that PACKHORSE_CA_FILE names: {error.strerror}.") from None
        try:
            connection = socket.create_connection(self._address, _CONNECT_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            secured = context.wrap_socket(connection, server_hostname=self._address[0])
        except ssl.SSLCertVerificationError as error:
            advice = "Set PACKHORSE_CA_FILE to a copy of the head's certificate."
            raise Unavailable(f"Cannot trust {self.description}: {error.verify_message}. {advice}") from None
        except (OSError, UnicodeError) as error:
            if self._reached:
                raise
            raise Unavailable(f"Cannot reach {self.description}: {getattr(error, 'strerror', '') or error}.") from None
        self._reached = True
        return secured


def find(scheduler: str | None = None, token: str | None = None) -> Endpoint:
    """The head that is named, here or by CCP_SCHEDULER; else the personal cluster, which is started if need be."""
    name = (scheduler or os.environ.get("CCP_SCHEDULER") or "").strip().lower()
    if name in ("", "localhost", "127.0.0.1", host_name(), os.uname().nodename.lower()):
        return LocalEndpoint(Home(), may_start=not name)
    found = re.fullmatch(r"(?:https://)?(?:([\w.-]+)|\[([\da-f:]+)\])(?::(\d{1,5}))?/?", name, re.ASCII)
    if found is None or int(found[3] or 443) > 65535:
        raise InvalidRequest(f"The scheduler cannot be {name!r}. Expected HOST, HOST:PORT or https://HOST:PORT.")
    return RemoteEndpoint(found[1] or found[2], int(found[3] or 443), token or os.environ.get("PACKHORSE_TOKEN", ""))

"""Where a head is: at a socket on this machine, or at an address, which `remote` dials."""

import os
import re
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from packhorse.client.home import Home, open_socket_path, system_folder
from packhorse.model.errors import InvalidRequest, Unavailable
from packhorse.system.host_names import full_host_name, host_name

DEFAULT_PORT = 443
SHARED_MARK = "head.shared"
"""A file in the system folder which says that the head there is one of several."""
NO_HEAD_ON_WINDOWS = "Windows has no personal cluster and no head: `packhorse login HEAD` connects to one on Linux."
NOT_RUNNING = FileNotFoundError, ConnectionRefusedError, NotADirectoryError
"""What connecting to the socket of a head raises when there is no head."""

Address = tuple[str, int]


class Endpoint(Protocol):
    description: str
    headers: dict[str, str]

    def open(self) -> socket.socket:
        """Raises OSError if the head may yet come back, and Unavailable if trying again is pointless."""


class LocalEndpoint:
    """The personal cluster, if it runs."""

    def __init__(self, home: Home) -> None:
        self.description = f"the personal cluster in {home.root}"
        self.headers = {"Host": "localhost"}
        self._home, self._first = home, True
        self._authority: bytes | None = None

    def open(self) -> socket.socket:
        first, self._first = self._first, False
        connection = self._reach(first)
        # A cluster that is made in the place of a removed one gives the same ids to other jobs.
        with suppress(FileNotFoundError), open(self._home.certificate, "rb") as file:
            authority = file.read()
            self._authority = self._authority or authority
            if authority != self._authority:
                connection.close()
                raise Unavailable(f"The cluster's folder {self._home.state} has been removed, and holds a new cluster.")
        return connection

    def _reach(self, first: bool) -> socket.socket:
        try:
            return connect_in(self._home.run)
        except NOT_RUNNING:
            if first and not self._home.runs_this_process():
                raise Unavailable(f"Cannot reach {self.description}: it is not running. Try `packhorse up`.") from None
            raise


class SystemEndpoint:
    """The system-wide head on this machine."""

    def __init__(self) -> None:
        self._folder = system_folder()
        self.description = f"the head in {self._folder}"
        self.headers = {"Host": "localhost"}
        self._reached = in_task()

    def open(self) -> socket.socket:
        try:
            connection = connect_in(self._folder)
        except OSError:
            if self._reached:
                raise
            cause = "it is not running. Its service, or `packhorse head`, starts it"
            if os.path.exists(os.path.join(self._folder, SHARED_MARK)):
                cause = "it stands by, or is not running. Name the cluster's heads to reach the active one"
            raise Unavailable(f"Cannot reach {self.description}: {cause}.") from None
        self._reached = True
        return connection


def in_task() -> bool:
    """Whether a task runs this process. Its head is then known to exist, so it waits out a restart."""
    return "PACKHORSE_ATTEMPT" in os.environ


def connect_in(folder: str) -> socket.socket:
    if sys.platform == "win32":
        raise Unavailable(NO_HEAD_ON_WINDOWS)
    path, descriptor = open_socket_path(folder)
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(path)
    except OSError:
        connection.close()
        raise
    finally:
        os.close(descriptor)
    return connection


def remote_addresses(names: str) -> list[Address]:
    """The heads that a scheduler's name means: one, several with commas between, or none if it is this machine."""
    if "," in names:
        return addresses(names)
    return [address] if (address := remote_address(names)) else []


def addresses(names: str) -> list[Address]:
    """Like `remote_addresses`, for a caller that uses the network even to reach this machine."""
    listed = names.lower().replace(",", " ").split() if "," in names else [names.strip().lower()]
    return list(dict.fromkeys(remote_address(name) or (name or "localhost", DEFAULT_PORT) for name in listed or [""]))


def remote_address(name: str) -> Address | None:
    """The host and port that one head's name means. None for this machine's own name without a port."""
    name = name.strip().lower()
    if name in ("", "localhost", "127.0.0.1", host_name(), full_host_name()):
        return None
    if ":" not in name and name == Home().name:  # The name that it had when its personal cluster was made.
        return None
    found = re.fullmatch(r"(?:https://)?(?:([\w.-]+)|\[([\da-f:]+)\])(?::(\d{1,5}))?/?", name, re.ASCII)
    if found is None or not 0 < int(found[3] or DEFAULT_PORT) < 65536:
        raise InvalidRequest(f"The scheduler cannot be {name!r}. Expected HOST, HOST:PORT or https://HOST:PORT.")
    return found[1] or found[2], int(found[3] or DEFAULT_PORT)


def show_addresses(heads: Sequence[Address]) -> str:
    return ",".join(map(show_address, heads))


def show_address(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

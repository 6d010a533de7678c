"""The ways to open a connection to a head, and how its address is written."""

import os
import re
import socket
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from packhorse.client.home import Home, open_socket_path, system_folder
from packhorse.model.errors import InvalidRequest, Unauthenticated, Unavailable
from packhorse.system.host_names import full_host_name, host_name

if TYPE_CHECKING:
    import ssl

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
    """The personal cluster."""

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
            shared = os.path.exists(os.path.join(self._folder, SHARED_MARK))
            cause = "it stands by, or is not running. Name the cluster's heads to reach the active one"
            stopped = "it is not running. Its service, or `packhorse head`, starts it"
            raise Unavailable(f"Cannot reach {self.description}: {cause if shared else stopped}.") from None
        self._reached = True
        return connection


class RemoteEndpoint:
    def __init__(self, address: Address, token: str, *, known_to_exist: bool = False) -> None:
        from packhorse.model.tokens import TokenParts

        self.description = f"the head at {show_address(address)}"
        self.headers = {"Host": show_address(address), "Authorization": f"Bearer {token.strip()}"}
        self._address, self._token, self._has_token = address, TokenParts.parse(token), bool(token)
        self._context: ssl.SSLContext | None = None
        self._reached = known_to_exist or in_task()

    def open(self) -> socket.socket:
        import ssl

        from packhorse.client import trust

        try:
            if self._token is None:
                trust.probe(self._address)  # That it cannot be reached would be the more useful thing to hear.
                problem = "What was given is not one." if self._has_token else "Run `packhorse login`."
                raise Unauthenticated(f"A call to {self.description} needs a valid token. {problem}")
            self._context = self._context or trust.context_from_environment()
            self._context = self._context or trust.context_for(trust.pinned_authority(self._address, self._token))
            connection = trust.connect(self._address, self._context)
        except ssl.SSLCertVerificationError as error:
            raise trust.explain(self._address, error) from None
        except (OSError, UnicodeError) as error:
            if self._reached:
                raise
            raise Unavailable(f"Cannot reach {self.description}: {getattr(error, 'strerror', '') or error}.") from None
        self._reached = True
        return connection


def login_for(heads: Sequence[Address], saved: Collection[str]) -> str:
    """The latest of the saved logins that names one of these heads, which may be part of a list, or ""."""
    names = set(map(show_address, heads))
    return next((login for login in reversed(list(saved)) if names.intersection(login.split(","))), "")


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


def in_task() -> bool:
    """A task's head is known to exist, so the task waits out its restart."""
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

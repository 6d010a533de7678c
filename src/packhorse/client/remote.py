"""Reaches a head over TLS. Of several, it finds the active one, and leaves that when another has taken over."""

import queue
import socket
import ssl
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress

from packhorse.client.endpoints import Address, Endpoint, in_task, show_address, show_addresses
from packhorse.client.transport import cause_of
from packhorse.client.wire import trust
from packhorse.model.errors import Unauthenticated, Unavailable
from packhorse.model.tokens import TokenParts

_TAKEOVER_SECONDS = 15
"""How long to wait when no head answers, since one may be about to."""
_RETRY_SECONDS = 0.2
_WATCH_SECONDS = 1


def endpoint_for(heads: Sequence[Address], token: str) -> Endpoint:
    return RemoteEndpoint(heads[0], token) if len(heads) == 1 else _SeveralHeads(heads, token)


def active_head(heads: Sequence[Address]) -> Address:
    return heads[0] if len(heads) == 1 else _SeveralHeads(heads, "").active()[0]


class RemoteEndpoint:
    def __init__(self, address: Address, token: str, *, known_to_exist: bool = False) -> None:
        self.description = f"the head at {show_address(address)}"
        self.headers = {"Host": show_address(address), "Authorization": f"Bearer {token.strip()}"}
        self._address, self._token, self._has_token = address, TokenParts.parse(token), bool(token)
        self._context: ssl.SSLContext | None = None
        self._reached = known_to_exist or in_task()

    def open(self) -> socket.socket:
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
            raise Unavailable(f"Cannot reach {self.description}: {cause_of(error)}.") from None
        self._reached = True
        return connection


class _SeveralHeads:
    def __init__(self, heads: Sequence[Address], token: str) -> None:
        # Each is opened only once it has answered.
        self._heads = {address: RemoteEndpoint(address, token, known_to_exist=True) for address in heads}
        self.description = f"the heads at {show_addresses(heads)}"
        self.headers = self._heads[heads[0]].headers | {"Host": show_addresses(heads)}
        self._reached = in_task()

    def open(self) -> socket.socket:
        address, term = self.active()
        try:
            connection = self._heads[address].open()
        except TimeoutError as error:  # A caller would give up, although another head may be about to take over.
            raise ConnectionError(str(error)) from None
        watched = weakref.ref(connection)  # A client that is dropped without being closed must leave nothing behind.
        for other in self._heads.keys() - {address}:
            threading.Thread(target=_break_if_overtaken, args=(watched, term, other), daemon=True).start()
        return connection

    def active(self) -> tuple[Address, int]:
        """The head that answers, and its term. All are asked at once, because a frozen one neither does nor refuses."""
        answers: queue.SimpleQueue[tuple[Address, int]] = queue.SimpleQueue()
        causes, over = dict.fromkeys(self._heads, "no answer"), threading.Event()

        def ask(address: Address) -> None:
            while not over.is_set():
                try:
                    answers.put((address, trust.probe(address).term))
                    break
                except (OSError, UnicodeError, Unavailable) as error:
                    causes[address] = cause_of(error).rstrip(".")
                    over.wait(_RETRY_SECONDS)

        for address in self._heads:
            threading.Thread(target=ask, args=(address,), daemon=True).start()
        try:
            found = answers.get(timeout=_TAKEOVER_SECONDS)
        except queue.Empty:
            cause = f"none is active ({'; '.join(f'{host}:{port}: {text}' for (host, port), text in causes.items())})"
            if self._reached:
                raise ConnectionError(cause) from None
            raise Unavailable(f"Cannot reach {self.description}: {cause}.") from None
        finally:
            over.set()
        self._reached = True
        return found


def _break_if_overtaken(watched: "weakref.ref[socket.socket]", term: int, other: Address) -> None:
    """Whoever waits on the connection then sees it closed, and tries again as after any restart of a head."""
    time.sleep(_WATCH_SECONDS)
    while _is_open(watched()):
        with suppress(OSError, UnicodeError, Unavailable):
            if trust.probe(other).term > term and (connection := watched()):
                # The method of a TLS socket would also drop its TLS state, under the thread that is using it.
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
                break
        time.sleep(_WATCH_SECONDS)


def _is_open(connection: socket.socket | None) -> bool:
    return connection is not None and connection.fileno() >= 0

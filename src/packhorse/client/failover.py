"""Finds the active one of several heads, and leaves it when another has taken over."""

import queue
import socket
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress

from packhorse.client import trust
from packhorse.client.endpoints import Address, Endpoint, RemoteEndpoint, in_task, show_addresses
from packhorse.model.errors import Unavailable

_TAKEOVER_SECONDS = 15
"""How long to wait when no head answers, since one may be about to."""
_RETRY_SECONDS = 0.2
_WATCH_SECONDS = 1


class SeveralHeads:
    def __init__(self, name: str, heads: Mapping[Address, RemoteEndpoint], *, known_to_exist: bool) -> None:
        self.description = f"the heads at {name}"
        self.headers = next(iter(heads.values())).headers | {"Host": name}
        self._heads, self._reached = heads, known_to_exist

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
                    causes[address] = str(getattr(error, "strerror", "") or error).rstrip(".")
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


def endpoint_for(heads: Sequence[Address], token: str) -> Endpoint:
    if len(heads) == 1:
        return RemoteEndpoint(heads[0], token)
    # Each is opened only once it has answered.
    each = {address: RemoteEndpoint(address, token, known_to_exist=True) for address in heads}
    return SeveralHeads(show_addresses(heads), each, known_to_exist=in_task())

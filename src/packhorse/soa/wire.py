"""Carries messages between two holders of a session's key, unread and unchanged.

Each end opens with a random greeting. Both greetings and the key give one AES-GCM key for each direction, and frames
are numbered. So nothing can be replayed, reflected or reordered, and a frame that opens proves who sent it.
"""

import hmac
import os
import socket
from collections import deque
from contextlib import suppress
from itertools import count
from typing import Any, Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import DecodeError, msgpack

from packhorse.soa.messages import FULL_BYTES, MAX_PAYLOAD_BYTES, FromBroker, ToBroker, Welcome

CONNECT_SECONDS = 5
INTRODUCTION_SECONDS = 60

_VERSION = b"packhorse-soa-1\n"
_GREETING_BYTES = len(_VERSION) + 32
_LENGTH_BYTES = 4
_FIRST_FRAME_BYTES, _FRAME_BYTES = 4096, MAX_PAYLOAD_BYTES + 2 * FULL_BYTES
_DECODERS: dict[str, msgpack.Decoder[Any]] = {
    "broker": msgpack.Decoder(ToBroker),
    "caller": msgpack.Decoder(FromBroker),
}
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


class Stranger(ConnectionError):
    """The other end lacks the key, or runs another version."""


class Wire:
    """One end of a connection, with no I/O. It can seal once it has been fed the other's greeting."""

    def __init__(self, key: bytes, end: Literal["broker", "caller"]) -> None:
        self.greeting, self.greeted = _VERSION + os.urandom(32), False
        self._key, self._decoder, self._buffer = key, _DECODERS[end], bytearray()
        self._end, self._other_end = (b"broker", b"caller") if end == "broker" else (b"caller", b"broker")
        self._sent, self._received, self._limit = count(), count(), _FIRST_FRAME_BYTES

    def seal(self, message: ToBroker | FromBroker) -> bytes:
        sealed = self._outgoing.encrypt(next(self._sent).to_bytes(12), msgpack.encode(message), None)
        return len(sealed).to_bytes(_LENGTH_BYTES) + sealed

    def feed(self, data: bytes) -> list[Any]:
        """The messages that `data` completes. Raises Stranger."""
        buffer, messages = self._buffer, []
        buffer += data
        if not self.greeted and len(buffer) >= _GREETING_BYTES:
            self._hear_greeting(bytes(buffer[:_GREETING_BYTES]))
            del buffer[:_GREETING_BYTES]
        while self.greeted and len(buffer) >= _LENGTH_BYTES:
            end = _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])
            if end > self._limit:
                raise Stranger("what answers does not have the session's key")
            if len(buffer) < end:
                break
            messages.append(self._take_frame(end))
        return messages

    def _hear_greeting(self, theirs: bytes) -> None:
        if not theirs.startswith(_VERSION):
            raise Stranger("what answers is not of this version of Packhorse")
        self._outgoing = AESGCM(hmac.digest(self._key, self._end + self.greeting + theirs, "sha256"))
        self._incoming = AESGCM(hmac.digest(self._key, self._other_end + theirs + self.greeting, "sha256"))
        self.greeted = True

    def _take_frame(self, end: int) -> Any:
        """It may be a gigabyte, so no more than two copies exist at once."""
        try:
            with memoryview(self._buffer)[_LENGTH_BYTES:end] as frame:
                opened = self._incoming.decrypt(next(self._received).to_bytes(12), frame, None)
            del self._buffer[:end]
            message = self._decoder.decode(opened)
        except (InvalidTag, DecodeError):
            raise Stranger("what answers does not have the session's key") from None
        self._limit = _FRAME_BYTES
        return message


class Channel:
    """A blocking connection to a broker that has proved itself. One thread may send while another reads."""

    def __init__(self, address: str, port: int, key: bytes, introduction: ToBroker) -> None:
        self.address = address, port
        self._socket, self._wire = socket.create_connection(self.address, CONNECT_SECONDS), Wire(key, "caller")
        self.inbox: deque[FromBroker] = deque()
        try:
            tune(self._socket)
            self._socket.settimeout(INTRODUCTION_SECONDS)
            self._socket.sendall(self._wire.greeting)
            while not self._wire.greeted:
                self.read()
            self.send(introduction)
            welcome = self.receive()
            assert isinstance(welcome, Welcome)
            self.job_id = welcome.job_id
            self._socket.settimeout(None)
        except BaseException:
            self._socket.close()
            raise

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: ToBroker) -> None:
        """A broken connection is left for the reader to find."""
        with suppress(OSError):
            self._socket.sendall(self._wire.seal(message))

    def read(self) -> None:
        """Wait for some bytes, and put the messages that they complete in the inbox."""
        if not (data := self._socket.recv(2**16)):
            raise ConnectionResetError("the broker closed the connection")
        self.inbox += self._wire.feed(data)

    def receive(self) -> FromBroker:
        while not self.inbox:
            self.read()
        return self.inbox.popleft()

    def close(self) -> None:
        self._socket.close()


def tune(connection: socket.socket) -> None:
    """Send at once, and notice a machine that has vanished. Kernels answer the probes, however busy a process is."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        with suppress(AttributeError, OSError):  # Not every system has them all.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

"""Carries messages over TLS between two holders of a service session's key.

A session has one key and one self-signed certificate. Each end presents that certificate, and trusts no other.
"""

import socket
import ssl
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import DecodeError, msgpack

from packhorse.soa.messages import Credentials, FromBroker, ToBroker, Welcome

CONNECT_SECONDS = 5
INTRODUCTION_SECONDS = 60

_LENGTH_BYTES = 4
_PIECE_BYTES = 2**18
_RECORD_BYTES = 2**14
"""The most that a TLS record holds, so that one read leaves none of it behind."""
_NO_KEY = "what answers does not have the session's key"
_ENCODER = msgpack.Encoder()
_TO_BROKER, _FROM_BROKER = msgpack.Decoder(ToBroker), msgpack.Decoder(FromBroker)
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


class Stranger(ConnectionError):
    """The other end lacks the key, or runs another version."""


def tls_context(credentials: Credentials, *, broker: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if broker else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=credentials.certificate)
    if broker:
        context.num_tickets = 0
    pair = (credentials.certificate + credentials.key).encode()
    if sys.platform == "win32":  # `ssl` reads a key only from a file.
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "session.pem")).write_bytes(pair)
            context.load_cert_chain(path)
    else:
        from packhorse.system import syscalls

        with open(syscalls.memfd_create("session"), "wb", buffering=0) as memory:
            memory.write(pair)
            context.load_cert_chain(f"/proc/self/fd/{memory.fileno()}")
    return context


class Wire:
    """One end of a connection, with no I/O. Unlike an SSLSocket, it lets one thread send while another reads."""

    def __init__(self, context: ssl.SSLContext) -> None:
        broker = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=broker)
        self._decoder = _TO_BROKER if broker else _FROM_BROKER
        self._buffer, self._lock = bytearray(), threading.Lock()
        self.established = False

    def shake_hands(self, data: bytes) -> bytes:
        """Take the other end's part of the handshake, and return our next. Raises Stranger."""
        self._incoming.write(data)
        try:
            self._tls.do_handshake()
            self.established = True
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            raise Stranger(_NO_KEY) from error
        return self._outgoing.read()

    def seal(self, message: ToBroker | FromBroker) -> Iterator[bytes]:
        """What to send, in pieces, as a message may be a gigabyte."""
        frame = bytearray()
        _ENCODER.encode_into(message, frame, _LENGTH_BYTES)
        frame[:_LENGTH_BYTES] = (len(frame) - _LENGTH_BYTES).to_bytes(_LENGTH_BYTES)
        for start in range(0, len(frame), _PIECE_BYTES):
            with self._lock:
                self._tls.write(frame[start : start + _PIECE_BYTES])
                piece = self._outgoing.read()
            yield piece

    def feed(self, data: bytes) -> list[Any]:
        """The messages that `data` completes. Raises Stranger."""
        buffer, messages = self._buffer, []
        try:
            with self._lock, suppress(ssl.SSLWantReadError):
                self._incoming.write(data)
                while self._incoming.pending and (record := self._tls.read(_RECORD_BYTES)):
                    buffer += record
            while len(buffer) >= (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])):
                with memoryview(buffer)[_LENGTH_BYTES:end] as frame:
                    messages.append(self._decoder.decode(frame))
                del buffer[:end]
        except ssl.SSLError as error:
            raise Stranger(_NO_KEY) from error
        except DecodeError:
            raise Stranger("what answers is not of this version of Packhorse") from None
        return messages


class Channel:
    """A blocking connection to a broker that has proved itself. One thread may send while another reads."""

    def __init__(self, address: str, port: int, credentials: Credentials, introduction: ToBroker) -> None:
        self.address, self.context = (address, port), tls_context(credentials, broker=False)
        self._socket, self._wire = socket.create_connection(self.address, CONNECT_SECONDS), Wire(self.context)
        self.inbox: deque[FromBroker] = deque()
        try:
            tune(self._socket)
            self._socket.settimeout(INTRODUCTION_SECONDS)
            self._socket.sendall(self._wire.shake_hands(b""))
            while not self._wire.established:
                self._socket.sendall(self._wire.shake_hands(self._receive_bytes()))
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
            for piece in self._wire.seal(message):
                self._socket.sendall(piece)

    def read(self) -> None:
        """Wait for some bytes, and put the messages that they complete in the inbox."""
        self.inbox += self._wire.feed(self._receive_bytes())

    def _receive_bytes(self) -> bytes:
        if not (data := self._socket.recv(2**16)):
            raise ConnectionResetError("the broker closed the connection")
        return data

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

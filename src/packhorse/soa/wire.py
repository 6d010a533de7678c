"""Carries messages over TLS between two holders of a service session's key.

A session has one key and one self-signed certificate. Each end presents that certificate, and trusts no other.
"""

import selectors
import socket
import ssl
import sys
import tempfile
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from msgspec import DecodeError, msgpack

from packhorse.soa.messages import Credentials, FromBroker, ToBroker, Welcome

CONNECT_SECONDS = 5
HANDSHAKE_SECONDS = 60

_LENGTH_BYTES = 4
_PIECE_BYTES = 2**18
_RECORD_BYTES = 2**14
"""The most that a TLS record holds, so that one read leaves none of it behind."""
_ENCODER = msgpack.Encoder()
_Selector = selectors.SelectSelector if sys.platform == "win32" else selectors.PollSelector
"""Neither needs a descriptor of its own, and `select` elsewhere refuses the high ones that a client may have."""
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


def framed(message: ToBroker | FromBroker) -> list[memoryview]:
    """What to send. It is in pieces, so that a message of a gigabyte is not encrypted all at once."""
    frame = bytearray()
    _ENCODER.encode_into(message, frame, _LENGTH_BYTES)
    frame[:_LENGTH_BYTES] = (len(frame) - _LENGTH_BYTES).to_bytes(_LENGTH_BYTES)
    return [memoryview(frame)[start : start + _PIECE_BYTES] for start in range(0, len(frame), _PIECE_BYTES)]


def unframed(buffer: bytearray, decoder: "msgpack.Decoder[Any]") -> list[Any]:
    """Take the whole messages out of `buffer`. Raises Stranger."""
    messages = []
    try:
        while len(buffer) >= (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])):
            with memoryview(buffer)[_LENGTH_BYTES:end] as frame:
                messages.append(decoder.decode(frame))
            del buffer[:end]
    except DecodeError:
        raise Stranger("what answers is not of this version of Packhorse") from None
    return messages


def connect(address: tuple[str, int], context: ssl.SSLContext) -> ssl.SSLSocket:
    """A connection to a broker that has proved itself."""
    connection = context.wrap_socket(socket.create_connection(address, CONNECT_SECONDS), do_handshake_on_connect=False)
    try:
        tune(connection)
        connection.settimeout(HANDSHAKE_SECONDS)
        connection.do_handshake()
    except OSError as error:
        connection.close()
        if isinstance(error, ssl.SSLCertVerificationError):
            raise Stranger("what answers does not have the session's key") from error
        raise
    return connection


class Channel:
    """A client's or a host's end of a connection. One thread may send while another reads.

    OpenSSL allows one thread at a time, so the socket does not block, and each waits for it outside the lock.
    """

    def __init__(self, address: str, port: int, credentials: Credentials, introduction: ToBroker) -> None:
        self.address, self.context = (address, port), tls_context(credentials, broker=False)
        self._socket, self._lock = connect(self.address, self.context), threading.Lock()
        self._buffer, self._decoder = bytearray(), msgpack.Decoder(FromBroker)
        self._readable, self._writable = _Selector(), _Selector()
        self._readable.register(self._socket, selectors.EVENT_READ)
        self._writable.register(self._socket, selectors.EVENT_WRITE)
        self.inbox: deque[FromBroker] = deque()
        try:
            self.send(introduction)
            while not self.inbox:
                self.read()
        except BaseException:
            self._socket.close()
            raise
        self.job_id = cast(Welcome, self.inbox.popleft()).job_id
        self._socket.setblocking(False)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: ToBroker) -> None:
        """A broken connection is left for the reader to find."""
        with suppress(OSError):
            for piece in framed(message):
                while piece:
                    try:
                        with self._lock:
                            piece = piece[self._socket.send(piece) :]
                    except ssl.SSLWantWriteError:
                        self._writable.select()

    def read(self) -> None:
        """Take what has arrived, and put the messages that it completes in the inbox."""
        with self._lock, suppress(ssl.SSLWantReadError):
            while len(record := self._socket.recv(_RECORD_BYTES)) == _RECORD_BYTES:
                self._buffer += record
            if not record:
                raise ConnectionResetError("the broker closed the connection")
            self._buffer += record
        self.inbox += unframed(self._buffer, self._decoder)

    def receive(self) -> FromBroker:
        while not self.inbox:
            self._readable.select()
            self.read()
        return self.inbox.popleft()

    def close(self) -> None:
        with self._lock:
            self._socket.close()


def tune(connection: socket.socket) -> None:
    """Send at once, and notice a machine that has vanished. Kernels answer the probes, however busy a process is."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        with suppress(AttributeError, OSError):  # Not every system has them all.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

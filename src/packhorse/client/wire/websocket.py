"""Just enough WebSocket to use a splice. Importing aiohttp would take longer than the rest of a short `srun`."""

import base64
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

_FINAL, _MASKED = 0x80, 0x80
_CONTINUATION, _BINARY, _PING, _PONG = 0x0, 0x2, 0x9, 0xA
_LONGER_LENGTHS = {126: 2, 127: 8}
_RECEIVE_BYTES = 256 * 1024
"""More than a TLS record, so that nothing stays behind where `poll` cannot see it."""


def upgrade_headers() -> dict[str, str]:
    key = base64.b64encode(os.urandom(16)).decode()
    return {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13", "Sec-WebSocket-Key": key}


class WebSocket:
    """For one thread at a time. Whatever goes wrong with it is an OSError."""

    def __init__(self, upgraded: socket.socket, close: Callable[[], None]) -> None:
        self._socket, self.close = upgraded, close
        self._unread, self._fragments = bytearray(), list[bytes]()
        if upgraded.family in (socket.AF_INET, socket.AF_INET6):
            # A head that loses its power says nothing, and a task may be as quiet.
            upgraded.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            upgraded.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for option in ("TCP_KEEPIDLE", "TCP_KEEPINTVL"):
                with suppress(AttributeError, OSError):  # An older Windows keeps to its own times.
                    upgraded.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), 5)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, frame: bytes, kind: int = _BINARY) -> None:
        size = len(frame)
        if size < 126:
            length = struct.pack("!B", _MASKED | size)
        elif size < 2**16:
            length = struct.pack("!BH", _MASKED | 126, size)
        else:
            length = struct.pack("!BQ", _MASKED | 127, size)
        mask = os.urandom(4)
        masked = int.from_bytes(frame) ^ int.from_bytes((mask * (size // 4 + 1))[:size])
        self._socket.sendall(bytes([_FINAL | kind]) + length + mask + masked.to_bytes(size))

    def receive(self) -> list[bytes]:
        """Reads once, and returns the frames which that completes."""
        if not (data := self._socket.recv(_RECEIVE_BYTES)):
            raise ConnectionResetError("the connection was closed")
        unread, frames = self._unread, list[bytes]()
        unread += data
        while len(unread) >= 2:
            final, kind = unread[0] & _FINAL, unread[0] & ~_FINAL
            if kind not in (_CONTINUATION, _BINARY, _PING, _PONG):  # The head sends nothing else, until it closes.
                if frames:
                    break
                raise ConnectionResetError("the connection was closed")
            start = 2 + _LONGER_LENGTHS.get(unread[1], 0)
            end = start + (int.from_bytes(unread[2:start]) if start > 2 else unread[1])
            if len(unread) < end:
                break
            payload = bytes(unread[start:end])
            del unread[:end]
            if kind == _PING:  # Pings and fragments come from a proxy.
                self.send(payload, _PONG)
            elif kind != _PONG:
                self._fragments.append(payload)
                if final:
                    frames.append(b"".join(self._fragments))
                    self._fragments.clear()
        return frames

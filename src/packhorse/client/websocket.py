"""Just enough WebSocket to use a splice. Importing aiohttp would take longer than the rest of a short `srun`."""

import base64
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

_FINAL, _BINARY, _MASKED = 0x80, 0x02, 0x80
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
        self._unread = bytearray()
        if upgraded.family in (socket.AF_INET, socket.AF_INET6):
            # A head that loses its power says nothing, and a task may be as quiet.
            upgraded.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            upgraded.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for option in ("TCP_KEEPIDLE", "TCP_KEEPINTVL"):
                with suppress(AttributeError, OSError):  # An older Windows keeps to its own times.
                    upgraded.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), 5)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, frame: bytes) -> None:
        size = len(frame)
        if size < 126:
            length = struct.pack("!B", _MASKED | size)
        elif size < 2**16:
            length = struct.pack("!BH", _MASKED | 126, size)
        else:
            length = struct.pack("!BQ", _MASKED | 127, size)
        # A mask protects caches that can read the traffic. None can, so it is the one that changes nothing.
        self._socket.sendall(bytes([_FINAL | _BINARY]) + length + bytes(4) + frame)

    def receive(self) -> list[bytes]:
        """Reads once, and returns the frames which that completes."""
        if not (data := self._socket.recv(_RECEIVE_BYTES)):
            raise ConnectionResetError("the connection was closed")
        unread, frames = self._unread, list[bytes]()
        unread += data
        while len(unread) >= 2:
            if unread[0] != _FINAL | _BINARY:  # The head sends only whole binary frames, until it closes.
                if frames:
                    break
                raise ConnectionResetError("the connection was closed")
            start = 2 + _LONGER_LENGTHS.get(unread[1], 0)
            end = start + (int.from_bytes(unread[2:start]) if start > 2 else unread[1])
            if len(unread) < end:
                break
            frames.append(bytes(unread[start:end]))
            del unread[:end]
        return frames

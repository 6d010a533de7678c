"""Just enough HTTP/1.1 to call a head. Importing `http.client` would take longer than the rest of `job submit`."""

import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress

_CHUNK_BYTES = 256 * 1024


class Connection:
    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._reader = connected.makefile("rb")
        self._length: int | None = 0
        self._chunked = False
        self.framed = self.reusable = True
        """Whether the reply says where it ends, and whether another request may then follow."""

    def request(self, method: str, target: str, headers: Mapping[str, str], body: bytes, timeout: float) -> int:
        """Send a request and return the status. The caller then reads `body` to its end, or closes."""
        fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._socket.settimeout(timeout)
        self._socket.sendall(
            f"{method} {target} HTTP/1.1\r\n{fields}Content-Length: {len(body)}\r\n\r\n".encode() + body
        )
        while (status := self._head()) < 200 and status != 101:  # A proxy may send such a reply ahead.
            pass
        return status

    def body(self) -> Iterator[bytes]:
        if self._chunked:
            while size := _number(self._line().partition(b";")[0], 16):
                yield from self._read(size)
                self._line()
            self._fields()
        elif self._length is not None:
            yield from self._read(self._length)
        else:
            yield from iter(lambda: self._reader.read1(_CHUNK_BYTES), b"")

    def close(self) -> None:
        self._reader.close()
        self._socket.close()

    def _head(self) -> int:
        status, fields = _number(self._line().partition(b" ")[2][:3]), self._fields()
        self._chunked = b"chunked" in fields.get(b"transfer-encoding", b"")
        self._length = _number(fields[b"content-length"]) if b"content-length" in fields else None
        self.framed = self._chunked or self._length is not None
        self.reusable = self.framed and b"close" not in fields.get(b"connection", b"")
        return status

    def _fields(self) -> dict[bytes, bytes]:
        lines = iter(lambda: self._line().strip().lower(), b"")
        return {name: value for name, _, value in (line.partition(b":") for line in lines)}

    def _line(self) -> bytes:
        line = self._reader.readline(65536)
        if not line.endswith(b"\n"):
            raise ConnectionResetError("the connection was closed")
        return line

    def _read(self, size: int) -> Iterator[bytes]:
        while size:
            data = self._reader.read(min(size, _CHUNK_BYTES))
            if not data:
                raise ConnectionResetError("the connection was closed")
            size -= len(data)
            yield data


def _number(text: bytes, base: int = 10) -> int:
    with suppress(ValueError):
        if (number := int(text, base)) >= 0:
            return number
    raise ConnectionError("the reply is not HTTP")

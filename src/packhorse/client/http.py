"""Just enough HTTP/1.1 to call a head. Importing `http.client` would take longer than the rest of `job submit`."""

import socket
from collections.abc import Iterator, Mapping

_CHUNK_BYTES = 256 * 1024


class Connection:
    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._reader = connected.makefile("rb")
        self._length: int | None = 0

    def request(self, method: str, target: str, headers: Mapping[str, str], body: bytes, timeout: float) -> int:
        """Send a request and return the status. The caller then reads `body` to its end, or closes."""
        fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._socket.settimeout(timeout)
        self._socket.sendall(
            f"{method} {target} HTTP/1.1\r\n{fields}Content-Length: {len(body)}\r\n\r\n".encode() + body
        )
        status = _number(self._line().partition(b" ")[2][:3])
        self._length = None
        while line := self._line().strip():
            name, _, value = line.partition(b":")
            if name.lower() == b"content-length":
                self._length = _number(value)
        return status

    def body(self) -> Iterator[bytes]:
        if self._length is not None:
            yield from self._read(self._length)
            return
        while size := _number(self._line(), 16):
            yield from self._read(size)
            self._line()
        self._line()

    def close(self) -> None:
        self._reader.close()
        self._socket.close()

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
    try:
        return int(text, base)
    except ValueError:
        raise ConnectionError("the reply is not HTTP") from None

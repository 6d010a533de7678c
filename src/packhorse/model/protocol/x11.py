"""What both ends of X11 forwarding must know: how an X client greets a server, and how authority files look.

A relay on the user's machine keeps one splice to each node, on which the node names every X client that has shown the
job's fake cookie. The relay fetches each with a splice of its own, whose first frame is the client's greeting.
"""

import struct
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

RELAY_VARIABLE = "PACKHORSE_X11_RELAY"
"""Names the relay of a step that brings its own display, and so does not use the job's."""
DISPLAY_VARIABLES = ("DISPLAY", "XAUTHORITY")
AUTHORITY_PREFIX = "packhorse-xauthority-"
FIRST_PORT = 6000
"""That of display 0."""
CHUNK_BYTES = 128 * 1024
GREETING_BYTES = 12
COOKIE_SCHEME = b"MIT-MAGIC-COOKIE-1"
INTERNET, INTERNET6, LOCAL, WILD = 0, 6, 256, 65535


class Greeting(Struct, frozen=True):
    """The fixed part of a client's first message. The name of a scheme and a cookie follow it."""

    order: Literal["<", ">"]
    major: int
    minor: int
    scheme_bytes: int
    cookie_bytes: int

    @classmethod
    def parse(cls, data: bytes) -> "Greeting":
        """Raises ValueError if it is not from an X client."""
        if len(data) != GREETING_BYTES or data[:1] not in (b"l", b"B"):
            raise ValueError("not an X11 greeting")
        order: Literal["<", ">"] = "<" if data[:1] == b"l" else ">"
        return cls(order, *struct.unpack(f"{order}2x4H2x", data))

    @property
    def remaining_bytes(self) -> int:
        return _padded_size(self.scheme_bytes) + _padded_size(self.cookie_bytes)

    def cookie_in(self, remainder: bytes) -> bytes:
        start = _padded_size(self.scheme_bytes)
        return remainder[start : start + self.cookie_bytes] if remainder[: self.scheme_bytes] == COOKIE_SCHEME else b""

    def showing(self, cookie: bytes) -> bytes:
        """The whole message, with this cookie or with none."""
        scheme, mark = cookie and COOKIE_SCHEME, b"l" if self.order == "<" else b"B"
        fixed = struct.pack(f"{self.order}cx4H2x", mark, self.major, self.minor, len(scheme), len(cookie))
        return fixed + _pad(scheme) + _pad(cookie)

    def refusal(self, reason: str) -> bytes:
        """A server's answer. X libraries print the reason on standard error."""
        line = f"packhorse: {reason}".encode(errors="replace")[:254] + b"\n"
        return struct.pack(f"{self.order}xB3H", len(line), 11, 0, _padded_size(len(line)) // 4) + _pad(line)


class Authority(Struct, frozen=True):
    """One entry of an authority file. An empty `display` matches any."""

    family: int
    address: bytes
    display: bytes
    scheme: bytes
    cookie: bytes

    def encode(self) -> bytes:
        fields = (self.address, self.display, self.scheme, self.cookie)
        return self.family.to_bytes(2) + b"".join(len(field).to_bytes(2) + field for field in fields)


def authorities(data: bytes) -> Iterator[Authority]:
    """As X libraries do, it stops quietly at an entry that is cut short."""
    position = 0
    while position < len(data):
        family, fields = int.from_bytes(data[position : position + 2]), []
        position += 2
        for _ in range(4):
            start = position + 2
            position = start + int.from_bytes(data[position:start])
            fields.append(data[start:position])
        if position <= len(data):
            yield Authority(family, *fields)


def _padded_size(size: int) -> int:
    return size + -size % 4


def _pad(data: bytes) -> bytes:
    return data.ljust(_padded_size(len(data)), b"\0")

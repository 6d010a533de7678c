"""Carries arbitrary bytes through strings that must be valid Unicode.

A file name may be any bytes, which Python shows as lone surrogates. JSON and databases refuse those, so between the
client and the process each such byte B travels as the private-use character U+10FF00 + B. A real character in that
range travels as its four bytes, which makes the mapping lossless.
"""

import sys
from collections.abc import Callable
from typing import Any

_BASE = 0x10FF00
_HIGH_BYTES = range(0x80, 0x100)
_ESCAPES = {0xDC00 + byte: chr(_BASE + byte) for byte in _HIGH_BYTES} | {
    _BASE + byte: "".join(chr(_BASE + part) for part in chr(_BASE + byte).encode()) for byte in _HIGH_BYTES
}
_UNESCAPES = {_BASE + byte: 0xDC00 + byte for byte in _HIGH_BYTES}

ESCAPE_PREFIX = chr(_BASE + 0x80).encode()[:2]
"""UTF-8 text without these bytes holds no escape."""


def escape(text: str) -> str:
    return text if text.isascii() else text.translate(_ESCAPES)


def unescape(text: str) -> str:
    return text if text.isascii() else to_bytes(text).decode(sys.getfilesystemencoding(), "surrogateescape")


def to_bytes(text: str) -> bytes:
    """The bytes that an escaped string stands for."""
    return text.encode() if text.isascii() else text.translate(_UNESCAPES).encode(errors="surrogateescape")


def from_bytes(data: bytes) -> str:
    return escape(data.decode(errors="surrogateescape"))


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Apply `change` to every string in nested lists and dicts."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(change, key): map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(change, item) for item in value]
    return value


def only_printable(text: str, stand_in: str = "") -> str:
    """`stand_in` replaces each other character, such as a line break or the escape that begins a terminal code."""
    return "".join(each if each.isprintable() else stand_in for each in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

"""Reads scripts, configuration files and node lists, which may have been saved on Windows."""

import json
import re

from packhorse.model import text
from packhorse.model.errors import InvalidRequest


def decode(data: bytes, name: str = "The file") -> str:
    """Bytes that are not UTF-8 are kept as they are. So is a carriage return, unless the first line ends in one."""
    try:
        content = text.pinned(data.decode(json.detect_encoding(data), "surrogateescape"))
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"{name} looks like {error.encoding}, but is damaged at byte {error.start}.") from None
    return re.sub(r"\r+\n|\r", "\n", content) if re.match(r"[^\n]*\r", content) else content


def read(path: str) -> str:
    with open(path, "rb") as file:
        return decode(file.read(), path)

"""The values of `--each` and `--each-line`."""

import glob
import json
import os
import re
from collections.abc import Iterable
from typing import BinaryIO

from packhorse.model import text
from packhorse.model.errors import InvalidRequest
from packhorse.model.values import MAX_REQUEST_BYTES


def matching_files(patterns: Iterable[str]) -> list[str]:
    """Each file once, however many of the patterns match it."""
    found: dict[str, str] = {}
    for pattern in patterns:
        if not (paths := glob.glob(os.path.expanduser(pattern), recursive=True)):
            raise InvalidRequest(f"No file matches {pattern!r}.")
        for path in sorted(paths):
            # A name with a dash in front would be read as an option.
            found.setdefault(path.removeprefix("./"), f"./{path}" if path.startswith("-") else path)
    return list(found.values())


def lines_of(file: BinaryIO) -> list[str]:
    """The lines that are not blank. Their bytes are kept as they are, unless the file is UTF-16 or UTF-32."""
    data = file.read(MAX_REQUEST_BYTES + 1)
    if len(data) > MAX_REQUEST_BYTES:
        raise InvalidRequest(f"{file.name} is larger than the limit of {MAX_REQUEST_BYTES // 2**20} MiB.")
    try:
        content = text.pinned(data.decode(json.detect_encoding(data), "surrogateescape"))
    except UnicodeDecodeError as error:
        raise InvalidRequest(
            f"{file.name} looks like {error.encoding}, but is damaged at byte {error.start}."
        ) from None
    if "\0" in content:
        line = content.count("\n", 0, content.index("\0")) + 1
        raise InvalidRequest(f"Line {line} of {file.name} holds a NUL byte, which no argument can.")
    return [line for line in re.split("[\r\n]", content.removesuffix("\x1a")) if line.strip()]

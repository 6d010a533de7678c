"""The values of `--each` and `--each-line`."""

import glob
import os
import re
from typing import BinaryIO

from packhorse.model.errors import InvalidRequest
from packhorse.model.values import MAX_REQUEST_BYTES


def matching_files(pattern: str) -> list[str]:
    paths = sorted(glob.glob(os.path.expanduser(pattern), recursive=True))
    if not paths:
        raise InvalidRequest(f"No file matches {pattern!r}.")
    return [f"./{path}" if path.startswith("-") else path for path in paths]  # Or it would be read as an option.


def lines_of(file: BinaryIO) -> list[str]:
    """The lines that are not blank. Their bytes are kept as they are, unless the file is UTF-16 or UTF-32."""
    data = file.read(MAX_REQUEST_BYTES + 1)
    if len(data) > MAX_REQUEST_BYTES:
        raise InvalidRequest(f"{file.name} is larger than the limit of {MAX_REQUEST_BYTES // 2**20} MiB.")
    try:
        encoding = _wide_encoding(data)
        content = data.decode(encoding) if encoding else os.fsdecode(data.removeprefix(b"\xef\xbb\xbf"))
    except UnicodeDecodeError as error:
        raise InvalidRequest(
            f"{file.name} looks like {error.encoding}, but is damaged at byte {error.start}."
        ) from None
    if "\0" in content:
        line = content.count("\n", 0, content.index("\0")) + 1
        raise InvalidRequest(f"Line {line} of {file.name} holds a NUL byte, which no argument can.")
    lines = [line for line in re.split("[\r\n]", content.removesuffix("\x1a")) if line.strip()]
    if not lines:
        raise InvalidRequest(f"{file.name} has no lines.")
    return lines


def _wide_encoding(data: bytes) -> str | None:
    if data.startswith((b"\xff\xfe\0\0", b"\0\0\xfe\xff")):
        return "utf-32"
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "utf-16"
    # Without a mark, UTF-16 shows in that most of every second byte is zero.
    for encoding, high_bytes in (("utf-16-le", data[1::2]), ("utf-16-be", data[::2])):
        if len(data) % 2 == 0 and high_bytes.count(0) > 0.6 * len(high_bytes):
            return encoding
    return None

"""The values of `--each` and `--each-line`."""

import glob
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from packhorse.model import text
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.values import MAX_REQUEST_BYTES

_ANY_DEPTH = re.compile(r"(|.*?[/\\])\*\*(?:[/\\](.*))?", re.DOTALL)


def matching_files(patterns: Iterable[str]) -> list[str]:
    """Each file once, however many of the patterns match it."""
    found: dict[str, str] = {}
    for pattern in patterns:
        if not (paths := list(_matches(os.path.expanduser(pattern)))):
            raise InvalidRequest(f"No file matches {pattern!r}.")
        for path in sorted(paths):
            # A name with a dash in front would be read as an option.
            found.setdefault(path.removeprefix("./"), f"./{path}" if path.startswith("-") else path)
    return list(found.values())


def _matches(pattern: str) -> Iterator[str]:
    """The pattern's paths. Python's own `**` would find a file again through every link to its folder."""
    if not (found := _ANY_DEPTH.fullmatch(pattern)):
        yield from glob.iglob(pattern)
        return
    above, below = found.groups("*")
    seen: set[str] = set()
    for top in glob.glob(above or os.curdir):
        for folder, subfolders, _ in os.walk(top, onerror=_note_unreadable, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:
                subfolders.clear()
                continue
            seen.add(real)
            visible = [name for name in subfolders if not name.startswith(".")]
            subfolders[:] = sorted(visible, key=lambda name: (os.path.islink(os.path.join(folder, name)), name))
            yield from _matches(os.path.join(glob.escape(folder if above else folder[2:]), below))


def _note_unreadable(error: OSError) -> None:
    print(f"Note: --each finds nothing in {error.filename}: {error.strerror}.", file=sys.stderr)


def lines_of(file: BinaryIO) -> list[str]:
    """The lines that are not blank. Their bytes are kept as they are, unless the file is UTF-16 or UTF-32."""
    data = file.read(MAX_REQUEST_BYTES + 1)
    if len(data) > MAX_REQUEST_BYTES:
        raise InvalidRequest(f"{file.name} is larger than the limit of {MAX_REQUEST_BYTES // 2**20} MiB.")
    encoding = json.detect_encoding(data)
    if encoding.endswith(("-le", "-be")) and b"\n" not in data:  # No mark and no lines: more likely `find -print0`.
        encoding = "utf-8"
    try:
        content = text.pinned(data.decode(encoding, "surrogateescape"))
    except UnicodeDecodeError as error:
        raise InvalidRequest(
            f"{file.name} looks like {error.encoding}, but is damaged at byte {error.start}."
        ) from None
    if "\0" in content:
        line = content.count("\n", 0, content.index("\0")) + 1
        raise InvalidRequest(f"Line {line} of {file.name} holds a NUL byte, which no argument can.")
    return [line for line in re.split("[\r\n]", content.removesuffix("\x1a")) if line.strip()]

"""The values of `--each` and `--each-line`."""

import errno
import glob
import os
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NoReturn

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
        yield from _glob(pattern)
        return
    above, below = found.groups("*")
    seen: set[str] = set()
    for top in _glob(above or os.curdir):
        for folder, subfolders, _ in os.walk(top, onerror=_refuse, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:
                subfolders.clear()
                continue
            seen.add(real)
            visible = [name for name in subfolders if not name.startswith(".")]
            subfolders[:] = sorted(visible, key=lambda name: (os.path.islink(os.path.join(folder, name)), name))
            yield from _matches(os.path.join(glob.escape(folder if above else folder[2:]), below))


def _glob(pattern: str) -> Iterator[str]:
    """The paths of a pattern without `**`. Python's own would pass in silence over a folder that it cannot read."""
    above, name = os.path.split(pattern)
    folders = _glob(above) if above != pattern and glob.has_magic(above) else [above]
    needed = os.R_OK | os.X_OK if glob.has_magic(name) else os.X_OK
    for folder in folders:
        if name and os.path.isdir(folder or os.curdir) and not os.access(folder or os.curdir, needed):
            _refuse(PermissionError(errno.EACCES, os.strerror(errno.EACCES), folder or os.curdir))
        yield from glob.iglob(os.path.join(glob.escape(folder), name))


def _refuse(error: OSError) -> NoReturn:
    raise InvalidRequest(f"--each cannot look in {error.filename}: {error.strerror}. Nothing was run.")


def lines_of(file: BinaryIO) -> list[str]:
    """The lines that are not blank. Their bytes are kept as they are, unless the file is UTF-16 or UTF-32."""
    import json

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

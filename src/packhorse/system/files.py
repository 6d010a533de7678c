"""Reads and writes the files in which commands and daemons keep settings and secrets."""

import os
import stat
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import msgspec

from packhorse.model.errors import InvalidRequest, PackhorseError

Content = TypeVar("Content")


def read_json(path: Path, kind: type[Content], advice: str = "") -> Content | None:
    """None if there is no such file. `advice` tells the user what to do about one that cannot be read."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, msgspec.DecodeError) as error:
        raise PackhorseError(f"Cannot read {path}: {error}. {advice}".rstrip()) from None


def read_password(path: str) -> str:
    """The first line of a file that is closed to other users."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_mode & 0o077:
            raise InvalidRequest(f"{path} must be a file that only its owner may read, as after `chmod 600`.")
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.readline(4096).removesuffix("\n")
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"Cannot read the password: {error}.") from None


def write_private(path: Path, data: bytes | Iterable[bytes]) -> None:
    """The file appears whole or not at all, and closed to other users. A link at `path` is replaced, never followed."""
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    if sys.platform == "win32":
        from packhorse.system import acls

        descriptor = acls.create_file(draft)
    else:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise

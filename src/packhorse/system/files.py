"""Writes files that hold secrets."""

import os
import sys
from pathlib import Path


def write_private(path: Path, data: bytes) -> None:
    """The file appears whole or not at all, and closed to other users. A link at `path` is replaced, never followed."""
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    if sys.platform == "win32":
        from packhorse.system import acls

        descriptor = acls.create_file(draft)
    else:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise

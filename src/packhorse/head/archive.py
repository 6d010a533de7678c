"""A backup: one tar file with the database, the keys and the head's own settings."""

import os
import shutil
import tarfile
import tempfile
from pathlib import Path

from sqlalchemy import Connection

from packhorse.model.errors import InvalidRequest
from packhorse.store import backup

DATABASE = "packhorse.db"
_COMPANIONS = ("authority.crt", "authority.key", "job-tokens.key", "head.json")


def create(connection: Connection, folder: Path, descriptor: int) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch, open(descriptor, "wb", closefd=False) as file:
        backup.copy(connection, Path(scratch, DATABASE))
        with tarfile.open(fileobj=file, mode="w") as archive:
            archive.add(Path(scratch, DATABASE), DATABASE)
            for name in _COMPANIONS:
                if (folder / name).exists():
                    archive.add(folder / name, name)


def restore(source: Path, folder: Path) -> None:
    """Make `folder`, which must not exist, from a backup. It appears only if all of it could be read."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, folder.name)
        draft.mkdir(0o700)
        try:
            with tarfile.open(source) as archive:
                for member in archive:
                    if member.name in (DATABASE, *_COMPANIONS) and (content := archive.extractfile(member)):
                        with open(os.open(draft / member.name, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                            shutil.copyfileobj(content, file)
        except (tarfile.TarError, EOFError):
            raise InvalidRequest(f"{source} is not a whole backup.") from None
        if not all((draft / name).exists() for name in (DATABASE, "head.json")):
            raise InvalidRequest(f"{source} is not a backup of a system-wide head.")
        backup.prepare_restored(draft / DATABASE)
        draft.rename(folder)

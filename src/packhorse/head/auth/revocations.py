"""The log of revoked tokens, from which a restore learns what its backup cannot know.

It lies beside the head's folder, which a restore replaces. It begins with a random name that the database holds too,
so a backup with that name was made after the log began, and every later revocation is in it.
"""

import os
import secrets
from pathlib import Path

from sqlalchemy import Connection

from packhorse.store.documents import Collection
from packhorse.system.files import write_private

_NAMES = Collection("revocation-log", str)


class RevocationLog:
    def __init__(self, head_folder: Path) -> None:
        self._path = head_folder.with_name("head.revocations")

    def begin(self, connection: Connection) -> None:
        """Start a new log, unless the present one belongs to this database."""
        if self.read(connection) is None:
            name = secrets.token_hex(16)
            write_private(self._path, f"{name}\n".encode())
            _NAMES.put(connection, "name", name)

    def add(self, token_id: str, expire_time: float = 0) -> None:
        """Note that a token expires early, or with no time that it is revoked."""
        try:
            with open(os.open(self._path, os.O_WRONLY | os.O_APPEND), "w") as file:
                print(token_id, expire_time, file=file, flush=True)
                os.fsync(file)
        except OSError:
            self.discard()

    def discard(self) -> None:
        """Remove a log that would have a gap. A restore then trusts no token."""
        self._path.unlink(missing_ok=True)

    def read(self, connection: Connection) -> list[tuple[str, float]] | None:
        """All that was added, or None if there is no whole log of this database."""
        try:
            name, *lines, unfinished = self._path.read_text().split("\n")
            entries = [(token_id, float(time)) for token_id, time in map(str.split, lines)]
        except (FileNotFoundError, ValueError):
            return None
        return entries if name == _NAMES.get(connection, "name") and not unfinished else None

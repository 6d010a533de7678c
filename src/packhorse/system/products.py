"""Tells a finished product of a run from one that was left half-written.

A mark is on disk before the run starts, and is removed only after it has succeeded and its product is on disk too. So
a product with no mark is whole, however the run or its node ended.
"""

import hashlib
import os
from contextlib import suppress


class Product:
    def __init__(self, workdir: str, pattern: str, path: str) -> None:
        """`path` is `pattern` with its placeholders filled. It may be a file or a folder."""
        self._path = os.path.normpath(os.path.join(workdir, path))
        # Above all that differs between runs, since a run may well begin by emptying its own folder.
        common = os.path.dirname(pattern.rstrip("/" + os.sep).partition("{")[0])
        self._folder = os.path.normpath(os.path.join(workdir, common))
        digest = hashlib.sha256(os.fsencode(self._path.removeprefix(self._folder).replace("\\", "/"))).hexdigest()
        self._mark = os.path.join(self._folder, f".packhorse-unfinished-{digest[:24]}")

    def is_finished(self) -> bool:
        # The product is looked for first, as its mark comes before it.
        return os.path.exists(self._path) and self._holder() is None

    def begin(self, attempt: str) -> None:
        os.makedirs(self._folder, exist_ok=True)
        with open(self._mark, "wb") as file:
            file.write(attempt.encode() + b"\n" + os.fsencode(self._path) + b"\n")
        _sync(self._mark)
        _sync(self._folder)

    def end(self, attempt: str, *, succeeded: bool) -> None:
        """An attempt on a node that was given up may end after its successor has begun, or even ended."""
        holder = self._holder()
        if holder is None and not succeeded:
            self.begin(attempt)
        elif holder == attempt and succeeded:
            for folder, _, names in os.walk(self._path):
                for name in (*names, os.curdir):
                    _sync(os.path.join(folder, name))
            _sync(self._path)
            os.unlink(self._mark)

    def _holder(self) -> str | None:
        """The attempt whose mark it is, if there is one."""
        try:
            with open(self._mark, "rb") as file:
                return file.readline(1000).decode(errors="replace").strip()
        except FileNotFoundError:
            return None


def _sync(path: str) -> None:
    if os.path.isfile(path) or os.path.isdir(path):
        with suppress(PermissionError, FileNotFoundError):  # Windows opens no folder, and syncs only for a writer.
            file = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
            try:
                os.fsync(file)
            finally:
                os.close(file)

"""Tells a finished product of a run from one that was left half-written.

A mark is on disk before the run starts, and is removed only after it has succeeded and its product is on disk too. So
a product with no mark is whole, however the run or its node ended.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import PurePath


class Product:
    def __init__(self, workdir: str, pattern: str, path: str) -> None:
        """`path` is `pattern` with its placeholders filled. It may be a file or a folder."""
        self._path = os.path.abspath(os.path.join(workdir, path))
        # Above all that differs between runs, since a run may well begin by emptying its own folder.
        fixed, _, varying = pattern.rstrip("/" + os.sep).partition("{")
        self._folder = os.path.abspath(os.path.join(workdir, os.path.dirname(fixed)))
        above = [str(folder) for folder in PurePath(self._path).parents]
        # An earlier job may have reached the same path by another pattern, and so have put its mark in another folder.
        self._marks = {self._mark_in(folder) for folder in (self._folder, *above)}
        if self._folder not in above:  # A value leads elsewhere, where a job from any other folder must find the mark.
            depth = len(PurePath(re.sub(r"\{[^}]*\}", "x", "{" + varying)).parts)
            self._folder = next((each for each in above[depth - 1 : depth] if os.access(each, os.W_OK)), self._folder)
        self._mark = self._mark_in(self._folder)

    def is_finished(self) -> bool:
        # The product is looked for first, as its mark comes before it.
        return os.path.exists(self._path) and not any(map(_is_there, self._marks))

    def begin(self, attempt: str) -> None:
        os.makedirs(self._folder, exist_ok=True)
        with open(self._mark, "wb") as file:
            file.write(attempt.encode() + b"\n" + os.fsencode(self._path) + b"\n")
        _sync(self._mark)
        _sync(self._folder)
        for earlier in self._marks - {self._mark}:
            with suppress(OSError):  # If it stays, that at worst costs a run.
                os.unlink(earlier)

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

    def _mark_in(self, folder: str) -> str:
        digest = hashlib.sha256(os.fsencode(self._path.removeprefix(folder).replace("\\", "/"))).hexdigest()
        return os.path.join(folder, f".packhorse-unfinished-{digest[:24]}")

    def _holder(self) -> str | None:
        """The attempt whose mark it is, if there is one."""
        try:
            with open(self._mark, "rb") as file:
                return file.readline(1000).decode(errors="replace").strip()
        except FileNotFoundError:
            return None


def _is_there(mark: str) -> bool:
    """Unlike `os.path.exists`, it does not take an error of the file system for a no."""
    try:
        os.lstat(mark)
    except FileNotFoundError:
        return False
    return True


def _sync(path: str) -> None:
    if os.path.isfile(path) or os.path.isdir(path):
        with suppress(PermissionError, FileNotFoundError):  # Windows opens no folder, and syncs only for a writer.
            file = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
            try:
                os.fsync(file)
            finally:
                os.close(file)

"""The job that `!!` stands for: the last that the calling script created or used, whatever other scripts do.

Each note is a file named after its writer's ancestors in the process session. The nearest of them that still lives
holds the note, so a script inherits those of its subshells. If no ancestor of a caller holds one, the newest counts.
"""

import os
import sys
from contextlib import suppress

from packhorse.client.home import Home

_PREFIX = "by"
_MOST_ANCESTORS = 10


def remember(job: int) -> None:
    folder = _folder()
    # Renamed into place, so that a command running beside this one never reads half an id.
    draft = os.path.join(folder, f"draft-{os.getpid()}")
    with suppress(OSError):
        os.makedirs(folder, 0o700, exist_ok=True)
        if sys.platform == "win32":  # There a link takes a privilege.
            with open(draft, "w") as file:
                file.write(str(job))
        else:
            os.symlink(str(job), draft)
        os.replace(draft, os.path.join(folder, "-".join([_PREFIX, *_ancestors()])))
        for paths in _notes_by_holder(folder).values():
            for superseded in paths[:-1]:
                os.unlink(superseded)


def recall() -> str | None:
    try:
        newest = {holder: paths[-1] for holder, paths in _notes_by_holder(_folder()).items()}
        if not newest:
            return None
        own = [newest[ancestor] for ancestor in _ancestors() if ancestor in newest]
        path = own[0] if own else max(newest.values(), key=_written)
        if sys.platform == "win32":
            with open(path) as file:
                return file.read()
        return os.readlink(path)
    except OSError:
        return None


def _folder() -> str:
    home = Home()
    return os.path.join(home.root, f"last-jobs.{home.name}")


def _notes_by_holder(folder: str) -> dict[str | None, list[str]]:
    """The paths of each holder's notes, from the oldest."""
    paths = [os.path.join(folder, name) for name in os.listdir(folder) if name.startswith(_PREFIX)]
    notes: dict[str | None, list[str]] = {}
    for path in sorted(paths, key=_written):
        ancestors = os.path.basename(path).split("-")[1:]
        notes.setdefault(next(filter(_lives, ancestors), None), []).append(path)
    return notes


def _written(path: str) -> int:
    try:
        return os.lstat(path).st_mtime_ns
    except FileNotFoundError:  # Another command has just found it superseded.
        return 0


def _ancestors() -> list[str]:
    """From the nearest, each as its pid and its start time. There are none on Windows.

    This process is the first, since a shell may execute its last command in its own place.
    """
    found: list[str] = []
    if sys.platform == "win32":
        return found
    pid, session = os.getpid(), os.getsid(0)
    while len(found) < _MOST_ANCESTORS and (status := _status(pid)) and status.session == session:
        found.append(f"{pid}.{status.start_time}")
        pid = status.parent
    return found


def _lives(ancestor: str) -> bool:
    pid, _, start_time = ancestor.partition(".")
    status = _status(int(pid))
    return status is not None and status.start_time == start_time


class _Status:
    def __init__(self, line: bytes) -> None:
        fields = line.rpartition(b")")[2].decode().split()
        self.parent, self.session, self.start_time = int(fields[1]), int(fields[3]), fields[19]


def _status(pid: int) -> _Status | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return _Status(file.read(1024))
    except OSError:
        return None

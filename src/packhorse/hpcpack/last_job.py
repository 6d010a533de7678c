"""The job that `!!` stands for: the last that the calling script created or used, whatever other scripts do.

A note is an empty file named SERIAL-JOB-ANCESTOR..., so it appears whole. The nearest of its writer's ancestors that
still lives holds it, so a script inherits the notes of its subshells. If a caller's hold none, the newest note counts.
"""

import os
import sys
from contextlib import suppress

from packhorse.client.home import Home

_MOST_ANCESTORS = 10
_MOST_NOTES = 16
"""Until there are more, no command that only writes a note pays for finding out who holds the others."""


def remember(job: int) -> None:
    with suppress(OSError):
        folder, notes = _notes()
        serial = int(notes[-1].partition("-")[0]) + 1 if notes else 0
        open(os.path.join(folder, "-".join([f"{serial:012}", str(job), *_ancestors()])), "wb").close()
        if len(notes) > _MOST_NOTES:
            for superseded in set(notes).difference(_newest_by_holder(notes).values()):
                os.unlink(os.path.join(folder, superseded))


def recall() -> str | None:
    with suppress(OSError):
        if notes := _notes()[1]:
            newest = _newest_by_holder(notes)
            return next((newest[each] for each in _ancestors() if each in newest), notes[-1]).split("-")[1]
    return None


def _notes() -> tuple[str, list[str]]:
    """The folder, and the notes in it from the oldest."""
    home = Home()
    folder = os.path.join(home.root, f"last-jobs.{home.name}")
    os.makedirs(folder, 0o700, exist_ok=True)
    return folder, sorted(name for name in os.listdir(folder) if name[0].isdigit())


def _newest_by_holder(notes: list[str]) -> dict[str | None, str]:
    return {next(filter(_lives, note.split("-")[2:]), None): note for note in notes}


def _ancestors() -> list[str]:
    """The ancestors in this process session, from the nearest. There are none on Windows.

    This process is the first, since a shell may execute its last command in its own place.
    """
    found: list[str] = []
    if sys.platform != "win32":
        name, parent, own_session = _process("self")
        session = own_session
        while name and session == own_session and len(found) < _MOST_ANCESTORS:
            found.append(name)
            name, parent, session = _process(parent)
    return found


def _lives(name: str) -> bool:
    return _process(name.partition(".")[0])[0] == name


def _process(pid: str) -> tuple[str, str, str]:
    """A process's name, which is PID.START_TIME, its parent and its session. All are empty if it has gone."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        line = file.read(1024).decode(errors="replace")
        fields = line.rpartition(")")[2].split()
        return f"{line.partition(' ')[0]}.{fields[19]}", fields[1], fields[3]
    return "", "", ""

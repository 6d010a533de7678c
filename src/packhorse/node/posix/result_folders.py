"""A folder for each user, in which their runs write `$PACKHORSE_RESULT`. It is what a container has to mount.

It outlasts the work, so a run that reports nothing costs no file. Its parent is the node manager's, so the user cannot
put a link in its place. On a shared node it is a small tmpfs, or the user could fill the disk of the node's state.
"""

import hashlib
import os
import subprocess
from contextlib import suppress
from pathlib import Path

from packhorse.model import text
from packhorse.model.protocol.messages import Outcome, Report
from packhorse.node import run_files
from packhorse.system import systemd

_RUNNER_GONE = (Outcome.BROKEN, Outcome.LOST, Outcome.STOPPED)
_MOUNT = "/bin/mount", "-t", "tmpfs", "-o", "size=64m,nr_inodes=16k,mode=700,nosuid,nodev", "packhorse"


class ResultFolders:
    def __init__(self, parent: Path) -> None:
        self._parent = str(parent.absolute())
        self._folders: dict[str, str] = {}
        """By work id."""
        self._bounded: set[str] | None = set() if systemd.runs_this_process() else None

    def provide(self, work_id: str, user: str, uid: int) -> str:
        folder = f"{self._parent}/results-{hashlib.sha256(text.to_bytes(user)).hexdigest()[:24]}"
        try:
            found = os.stat(folder)
        except FileNotFoundError:
            os.mkdir(folder, 0o700)
            owner = -1
        else:
            owner = found.st_uid
            if found.st_mode & 0o700 != 0o700:  # An earlier run has closed it.
                os.chmod(folder, 0o700)
        if uid > 0 and self._bounded is not None and folder not in self._bounded:
            self._bounded.add(folder)
            if not os.path.ismount(folder):
                subprocess.run([*_MOUNT, folder], check=False)
                owner = -1
        if uid not in (-1, owner):
            os.chown(folder, uid, -1)
        self._folders[work_id] = folder
        return text.escape(folder)

    def keep(self, work_id: str, folder: str) -> None:
        self._folders[work_id] = text.unescape(folder)

    def release(self, report: Report) -> None:
        """A runner removes each file that it reads, unless it was killed first."""
        if folder := self._folders.pop(report.work_id, None):
            for result in report.results:
                if result.outcome in _RUNNER_GONE:
                    run_files.remove(f"{folder}/{report.work_id}.{result.number}.json")

    def finish_adoption(self) -> None:
        """Remove the files of work that is gone, as after a reboot."""
        for folder in Path(self._parent).glob("results-*"):
            with suppress(OSError):
                for name in os.listdir(folder):
                    if name.rsplit(".", 2)[0] not in self._folders:
                        run_files.remove(f"{folder}/{name}")

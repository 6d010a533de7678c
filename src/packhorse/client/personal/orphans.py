"""Finds what still runs of personal clusters whose folders have been removed. Only their command lines name them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from packhorse.client.home import Home

DAEMON = "packhorse.daemons.personal_cluster"
_FORK_SERVER = "packhorse.node.posix.forkserver"


def daemons(home: Home) -> list[int]:
    """The daemons whose locks are no longer where a command would look."""
    found = []
    for pid, arguments in _running(DAEMON):
        if len(arguments) == 3 and arguments[0] == home.root and pid != os.getpid():
            with suppress(OSError):
                locks = Path(home.root).glob(f"*/run/{arguments[1]}.lock")
                if not any(lock.samefile(f"/proc/{pid}/fd/{arguments[2]}") for lock in locks):
                    found.append(pid)
    return found


def socket_folders(home: Home) -> list[Path]:
    """The runners' folders: all of this cluster's, and those of any other in its root that have gone."""
    folders = {Path(arguments[0]) for _, arguments in _running(_FORK_SERVER) if arguments}
    in_root = (folder for folder in folders if folder.parents[3:4] == (Path(home.root),))
    return sorted(folder for folder in in_root if folder.is_relative_to(home.run) or not folder.exists())


def _running(module: str) -> Iterator[tuple[int, list[str]]]:
    """The pids and arguments of this user's processes that run a module, and to which paths mean what they do to us."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if os.stat(f"/proc/{pid}").st_uid == os.getuid():
                words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")[:-1]
                if words[1:4] == ["-P", "-m", module] and os.path.samefile(f"/proc/{pid}/ns/mnt", "/proc/self/ns/mnt"):
                    yield int(pid), words[4:]

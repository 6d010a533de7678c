"""Where a job's scratch folders are on this node, and how they are kept from systemd while the job runs."""

import fcntl
import os
import subprocess
from contextlib import suppress
from pathlib import Path

from packhorse.model import text
from packhorse.node.environment import Host

_SHARED_MEMORY = "/dev/shm/"
_OWN_MEMORY = "/run/packhorse-scratch/"


def own_path(path: str, node: str, host: Host) -> str:
    """The path is the same on every machine, as MPICH needs, unless this node may share its machine with another."""
    # A personal cluster and its node keep the name that the machine had at first.
    alone = node in (os.uname().nodename.partition(".")[0].lower(), host.system.get("CCP_SCHEDULER"))
    return text.unescape(path if alone else f"{path}-{node}")


def places(path: str) -> list[str]:
    """Everywhere that `shelter` may have put the folder."""
    moved = _OWN_MEMORY + path.removeprefix(_SHARED_MEMORY)
    return [path, moved] if os.path.dirname(path) + "/" == _SHARED_MEMORY and os.path.ismount(_OWN_MEMORY) else [path]


def shelter(path: str) -> str:
    """Where to make the folder. Only root can do anything about systemd, and only if that runs is there need to."""
    if os.getuid() == 0 and os.path.isdir("/run/systemd/system"):
        with suppress(OSError, subprocess.CalledProcessError):  # Root may lack these rights in a container.
            _exempt_from_ageing(os.path.dirname(path))
            if path.startswith(_SHARED_MEMORY):  # A user's last logout removes all of the user's files there.
                _mount_own_memory()
    return places(path)[-1]


def _exempt_from_ageing(parent: str) -> None:
    rule = Path("/run/tmpfiles.d", f"packhorse{parent.replace('/', '-')}.conf")
    if not rule.exists():
        rule.parent.mkdir(exist_ok=True)
        rule.write_bytes(os.fsencode(f'x "{parent}/packhorse-*"\n'))


def _mount_own_memory() -> None:
    with open("/run/packhorse-scratch.lock", "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # A second mount would hide another job's folder.
        if not os.path.ismount(_OWN_MEMORY):
            os.makedirs(_OWN_MEMORY, exist_ok=True)
            words = "/bin/mount", "-t", "tmpfs", "-o", "mode=755,nosuid,nodev", "packhorse", _OWN_MEMORY
            subprocess.run(words, check=True, capture_output=True)

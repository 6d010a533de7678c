"""Keeps a personal cluster's daemons from being ended by systemd when their user logs out.

It ends a login session's processes if `KillUserProcesses` is set. It always ends those of the user's service manager,
which include a desktop's terminals, and then removes the user's shared memory. Neither befalls a user who lingers.
"""

import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

_SLICE = "packhorse.slice"
_ANSWER_SECONDS = 10


@cache
def shelter() -> list[str]:
    """The words to put before a daemon's command. Where a logout would end it, this also makes the user linger."""
    if not _ends_at_logout(Path("/proc/self/cgroup").read_text(errors="replace")):
        return []
    # Without delegation, systemd would stop the whole scope when one task is killed for memory.
    scope = ["systemd-run", "--user", "--scope", "--quiet", "--collect", "--property=Delegate=yes"]
    if _ask(*scope, "true") is None:
        print("Warning: systemd will end this cluster at logout, as `systemd-run --user` fails.", file=sys.stderr)
        return []
    _linger()
    return [*scope, f"--slice={_SLICE}", "--"]


def _linger() -> None:
    user = str(os.getuid())
    if _ask("loginctl", "show-user", user, "--property=Linger", "--value") == "yes":
        return
    if _ask("loginctl", "--no-ask-password", "enable-linger", user) is None:
        news = "Warning: systemd will end this cluster at logout, as `loginctl enable-linger` fails."
    else:
        news = "Note: your account now lingers, so that jobs outlast a logout. `loginctl disable-linger` undoes that."
    print(news, file=sys.stderr)


def _ends_at_logout(cgroups: str) -> bool:
    paths = (line.split(":", 2) for line in cgroups.splitlines())
    path = next((path for _, kind, path in paths if kind in ("", "name=systemd") and "/user.slice/" in path), "")
    unit = path.rpartition("/")[2]
    if unit.startswith("session-"):
        manager = "org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"
        return _ask("busctl", "get-property", *manager, "KillUserProcesses") == "b true"
    # A service that the user wrote is left to end when the user says.
    return (unit.endswith(".scope") or unit.startswith(("app-", "gnome-terminal"))) and f"/{_SLICE}/" not in path


def _ask(*words: str) -> str | None:
    """What a command prints, or None if it fails."""
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ANSWER_SECONDS, check=True)
        return done.stdout.decode(errors="replace").strip()
    return None

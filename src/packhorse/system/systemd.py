"""What a daemon says to systemd, and asks of it. Elsewhere, none of this does anything."""

import os
import socket
import subprocess
import sys
from contextlib import suppress


def is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


def runs_this_process() -> bool:
    """Whether this is the main process of one of the system's services."""
    return sys.platform == "linux" and os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid()) and os.getuid() == 0


def notify_ready() -> None:
    if sys.platform == "linux" and (address := os.environ.pop("NOTIFY_SOCKET", "")):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, suppress(OSError):
            manager.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)


def is_shutting_down() -> bool:
    return runs_this_process() and _ask("systemctl", "is-system-running") == "stopping"


def keep_unit(name: str, description: str, properties: list[str]) -> int:
    """Start a service that only waits, unless it runs already. Returns its pid, or 0 if there is no such service."""
    options = [f"--unit={name}", f"--description={description}", *(f"--property={each}" for each in properties)]
    _ask("systemd-run", "--collect", "--service-type=exec", *options, "sleep", "infinity")
    return int(_ask("systemctl", "show", "--value", "--property=MainPID", name) or 0)


def _ask(*command: str) -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()
    return ""

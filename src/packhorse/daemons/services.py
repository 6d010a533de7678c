"""What the two services of a system-wide cluster share. Both run in the foreground."""

import os
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from packhorse.client.home import system_folder
from packhorse.model.errors import PackhorseError, WrongState, first_cause


def claim(service: str) -> Path:
    """The service's folder, once it is certain that no other process runs the service and no user could tamper."""
    root = Path(system_folder())
    if sys.platform == "win32":
        from packhorse.daemons import windows_node

        return windows_node.claim(root, service)
    import fcntl

    try:
        if not root.exists():
            root.mkdir(parents=True)
            root.chmod(0o755)
        status = root.stat()
        if status.st_uid != os.getuid() or status.st_mode & 0o022:
            advice = " Run this as its owner, or set PACKHORSE_SYSTEM_DIR." * (status.st_uid != os.getuid())
            raise WrongState(f"{root} must belong to this account, and be writable by no other.{advice}")
        lock = os.open(root / f"{service}.lock", os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise WrongState(f"A {service} is already running in {root}.") from None
    except PermissionError:
        raise WrongState(f"Cannot write to {root}. Run this as root, or set PACKHORSE_SYSTEM_DIR.") from None
    return root / service


def run(service: Coroutine[Any, Any, None]) -> None:
    from packhorse.daemons import wiring

    if sys.platform == "win32":
        import asyncio as event_loop
    else:
        import uvloop as event_loop

    wiring.start_logging()
    try:
        event_loop.run(service)
    except ExceptionGroup as group:
        known, unknown = group.split(PackhorseError)
        if known is None or unknown:
            raise
        raise first_cause(known) from None

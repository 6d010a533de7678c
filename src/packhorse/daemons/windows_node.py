"""The Windows side of `packhorse join`."""

import msvcrt
import os
import secrets
from asyncio import Event
from pathlib import Path

from packhorse.daemons import wiring
from packhorse.model.errors import WrongState
from packhorse.system import acls


def claim(root: Path, service: str) -> Path:
    """Keeps the service's folder for this process, and from every other user."""
    try:
        root.parent.mkdir(parents=True, exist_ok=True)
        for folder, reader in ((root, acls.USERS), (root / service, "")):
            if not folder.exists():
                acls.create_folder(folder, reader)
            if acls.others_can_write(folder):
                raise WrongState(
                    f"{folder} must belong to this account or the administrators, and be writable by no other."
                )
        lock = os.open(root / service / "lock", os.O_WRONLY | os.O_CREAT)
    except PermissionError:
        raise WrongState(
            f"Cannot write to {root}. Run this as an administrator, or set PACKHORSE_SYSTEM_DIR."
        ) from None
    try:
        msvcrt.locking(lock, msvcrt.LK_NBLCK, 1)
    except OSError:
        raise WrongState(f"A {service} is already running in {root}.") from None
    return root / service


async def serve(node: wiring.NodeConfig, head: wiring.RemoteHead, mapped_users: list[str], stop: Event) -> None:
    from packhorse.node.windows.executor import WindowsExecutor
    from packhorse.system.output_store import OutputStore

    output, system = OutputStore(node.folder / "output"), wiring.install_variables(node)
    executor = WindowsExecutor(node.hardware, system, output, job_files=node.job_files, mapped_users=mapped_users)
    # No task has outlived the last node manager. New records tell the head so, and it queues them again at once.
    await wiring.manage(node, executor, output, secrets.token_hex(8), head, stop)

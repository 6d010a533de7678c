"""The folder of a system-wide head or node: who may have it, and what it remembers of how the service was set up."""

import os
import sys
from pathlib import Path

from msgspec import Struct

from packhorse.client.home import system_folder
from packhorse.model.errors import WrongState
from packhorse.model.protocol.gpus import AUTOMATIC
from packhorse.system.files import read_json

NOT_JOINED = "This machine has not joined a head. `packhorse token join` on the head prints the command."


class HeadSetup(Struct):
    address: str
    """What nodes and users call the head, or all of the cluster's heads with commas between."""
    listen: tuple[str, int]
    site_keys: tuple[str, str, str] | None = None


class NodeSetup(Struct):
    head: str
    authority: str
    credential: str
    name: str
    cores: int | None
    groups: list[str]
    remote: bool
    gpus: str = AUTOMATIC
    mapped_users: list[str] = []


def node_setup(folder: Path) -> NodeSetup:
    if setup := read_json(folder / "node.json", NodeSetup):
        return setup
    raise WrongState(NOT_JOINED)


def claim(service: str) -> Path:
    """The service's folder, once it is certain that no other process runs the service and no user could tamper."""
    root = Path(system_folder())
    try:
        _lock(root, service)
    except BlockingIOError:
        raise WrongState(f"A {service} is already running in {root}.") from None
    except PermissionError:
        account = "an administrator" if sys.platform == "win32" else "root"
        raise WrongState(f"Cannot write to {root}. Run this as {account}, or set PACKHORSE_SYSTEM_DIR.") from None
    return root / service


if sys.platform == "win32":
    import msvcrt

    from packhorse.system import acls

    def _lock(root: Path, service: str) -> None:
        root.parent.mkdir(parents=True, exist_ok=True)
        for folder, reader in ((root, acls.USERS), (root / service, "")):
            if not folder.exists():
                acls.create_folder(folder, reader)
            if acls.others_can_write(folder):
                owners = "this account or the administrators"
                raise WrongState(f"{folder} must belong to {owners}, and be writable by no other.")
        lock = os.open(root / service / "lock", os.O_WRONLY | os.O_CREAT)
        try:
            msvcrt.locking(lock, msvcrt.LK_NBLCK, 1)
        except OSError:  # Windows reports a lock that is held as a lack of permission.
            raise BlockingIOError from None

else:
    import fcntl

    def _lock(root: Path, service: str) -> None:
        if not root.exists():
            root.mkdir(parents=True)
            root.chmod(0o755)
        status, rule = root.stat(), f"{root} must belong to this account, and be writable by no other."
        if status.st_uid != os.getuid():
            raise WrongState(f"{rule} Run this as its owner, or set PACKHORSE_SYSTEM_DIR.")
        if status.st_mode & 0o022:
            raise WrongState(rule)
        lock = os.open(root / f"{service}.lock", os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

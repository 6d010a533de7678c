"""What the two services of a system-wide cluster share. Both run in the foreground."""

import os
import sys
from collections.abc import Coroutine
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
import msgspec
from msgspec import Struct

from packhorse.client.home import system_folder
from packhorse.model.errors import (
    PackhorseError,
    WrongState,
    first_cause,
)

if TYPE_CHECKING:
    pass

Saved = TypeVar("Saved", bound=Struct)

setup_only_option = click.option("--setup-only", is_flag=True, help="Stop once it is set up; a service then runs it.")


@click.command()
@click.argument("service", type=click.Choice(["head", "node"]))
def unit(service: str) -> None:
    """Print the systemd unit file for a head or a node."""
    template = files("packhorse.cli").joinpath(f"units/packhorse-{service}.service").read_text()
    print(template.replace("/usr/bin/python3", sys.executable), end="")


@click.command("windows-service")
@click.argument("action", type=click.Choice(["install", "remove"]))
def windows_service(action: str) -> None:
    """Run the node manager as a Windows service.

    `install` starts it now and at every boot. `remove` stops and removes it.
    """
    if sys.platform != "win32":
        raise WrongState("This is for Windows. On Linux, `packhorse unit node` prints a systemd unit.")
    from packhorse.cli import windows_service as service

    if action == "install":
        print(f"The service {service.NAME} runs. Its log is {service.install()}.")
    else:
        service.remove()
        print(f"The service {service.NAME} is removed.")


def claim(service: str) -> Path:
    """The service's folder, once it is certain that no other process runs the service and no user could tamper."""
    root = Path(system_folder())
    if sys.platform == "win32":
        from packhorse.cli import windows_node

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


def load(path: Path, kind: type[Saved]) -> Saved | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise PackhorseError(f"{path} is damaged: {error}.") from None


def run(service: Coroutine[Any, Any, None]) -> None:
    from packhorse.cli import wiring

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

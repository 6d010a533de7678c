"""`packhorse unit` and `windows-service`, which have the system run a head or a node."""

import os
import sys
from importlib.resources import files

import click

from packhorse.client.home import system_folder
from packhorse.model.errors import WrongState

_USUAL_FOLDER = "/var/lib/packhorse"


@click.command()
@click.argument("service", type=click.Choice(["head", "node"]))
def unit(service: str) -> None:
    """Print the systemd unit file for a head or a node."""
    template = files("packhorse.cli").joinpath(f"units/packhorse-{service}.service").read_text()
    if (folder := os.path.abspath(system_folder()).replace("%", "%%")) != _USUAL_FOLDER:
        variable = f"Environment={_quoted(f'PACKHORSE_SYSTEM_DIR={folder}')}"
        template = template.replace(_USUAL_FOLDER, folder).replace("[Service]", f"[Service]\n{variable}")
    print(template.replace("/usr/bin/python3", _quoted(sys.executable.replace("%", "%%"))), end="")


def _quoted(word: str) -> str:
    escaped = word.replace("\\", "\\\\").replace('"', '\\"')
    return word if escaped == word and not set(word) & set(" \t'") else f'"{escaped}"'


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

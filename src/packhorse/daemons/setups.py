"""What a system-wide head or node remembers of how it was set up."""

from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from packhorse.daemons import setups
from packhorse.model.errors import PackhorseError, WrongState
from packhorse.model.protocol.gpus import AUTOMATIC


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


Saved = TypeVar("Saved", bound=Struct)


def load(path: Path, kind: type[Saved]) -> Saved | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise PackhorseError(f"{path} is damaged: {error}.") from None


NOT_JOINED = "This machine has not joined a head. `packhorse token join` on the head prints the command."


def saved_setup(folder: Path) -> NodeSetup:
    if setup := setups.load(folder / "node.json", NodeSetup):
        return setup
    raise WrongState(NOT_JOINED)

"""Mends the commands that `packhorse shims` wrote, once the installation that they name has been removed."""

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

from packhorse.client import wrappers
from packhorse.client.home import Home
from packhorse.system.files import write_private

_NOTE = "shim-folders"
_SHIM = re.compile(rb"#!(\S+).*\n# Written by (?:Packhorse|`packhorse shims`)\.\n(?:exec (.*))?")


def note(folder: Path) -> None:
    home, path = Home(), bytes(folder.absolute())
    if path not in (noted := _noted(home)):
        with suppress(OSError):
            os.makedirs(home.root, 0o700, exist_ok=True)
            write_private(Path(home.root, _NOTE), b"\0".join([*noted, path]))


def mend(home: Home) -> None:
    """Rewrite the broken shims in the folders that were noted, and along the PATH."""
    for folder in map(Path, {*map(os.fsdecode, _noted(home)), *os.get_exec_path()}):
        with suppress(OSError):
            if _is_broken(folder / "srun"):
                for path in filter(_is_broken, list(folder.iterdir())):
                    write_private(path, wrappers.script(path.name))
                    path.chmod(0o755)


def _noted(home: Home) -> list[bytes]:
    with suppress(OSError):
        return Path(home.root, _NOTE).read_bytes().split(b"\0")
    return []


def _is_broken(path: Path) -> bool:
    with suppress(OSError, ValueError):
        if path.is_file() and not path.is_symlink() and path.stat().st_uid == os.getuid():
            with path.open("rb") as file:
                if found := _SHIM.match(file.read(65536)):
                    return not os.path.exists(shlex.split(os.fsdecode(found[2]))[0] if found[2] else found[1])
    return False

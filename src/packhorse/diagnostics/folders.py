"""Writes a copy of a run's folder, and finds what has changed in it."""

from collections.abc import Mapping
from pathlib import Path

from packhorse.diagnostics.model import MAX_FILES, RunFile
from packhorse.model.errors import LimitReached


def unpack(files: Mapping[str, RunFile], folder: Path) -> None:
    for name, file in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.data)
        path.chmod(0o700 if file.executable else 0o600)


def changes(folder: Path, before: Mapping[str, RunFile], room: int) -> dict[str, RunFile]:
    """The regular files that are new or different, if they fit in `room` bytes."""
    changed: dict[str, RunFile] = {}
    for path in folder.rglob("*"):
        if path.is_symlink() or not path.is_file():
            continue
        name = path.relative_to(folder).as_posix()
        old = before.get(name)
        with path.open("rb") as stream:
            data = stream.read(max(room, len(old.data) if old else 0) + 1)
        if old is None or data != old.data:
            changed[name], room = RunFile(data, bool(path.stat().st_mode & 0o100)), room - len(data)
        if room < 0 or len(changed) >= MAX_FILES:
            raise LimitReached(f"DIAG_DATA has no room for {name}.")
    return changed

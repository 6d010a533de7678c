"""Reads the Windows paths of HPC Pack scripts on Linux."""

import re
import shlex
from collections.abc import Mapping

_WINDOWS_ROOT = re.compile(r"\\\\|[A-Za-z]:(?:[\\/]|$)")
_WINDOWS_PROGRAM = re.compile(rf"""\s*(?:(["'])((?:{_WINDOWS_ROOT.pattern}).*?)\1|((?:{_WINDOWS_ROOT.pattern})\S*))""")


class LaunchError(Exception):
    """A task cannot start. The text names the path and the cause."""

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def local_path(path: str, path_map: Mapping[str, str]) -> str:
    if not _WINDOWS_ROOT.match(path):
        return path.replace("\\", "/")
    parts = _parts(path)
    for prefix in sorted(path_map, key=len, reverse=True):
        known = _parts(prefix.lower())
        if known == [part.lower() for part in parts[: len(known)]]:
            return "/".join([path_map[prefix].rstrip("/"), *parts[len(known) :]]) or "/"
    root = "\\\\" + "\\".join(parts[:2]) if path.startswith("\\") else parts[0]
    raise LaunchError(f"{path} is a Windows path. Say where it is mounted: cluscfg setparams 'PathMap={root}=/mnt/...'")


def with_local_program(line: str, path_map: Mapping[str, str]) -> str:
    """The shell line, with its first word mapped if that is a UNC or drive path."""
    found = _WINDOWS_PROGRAM.match(line)
    return shlex.quote(local_path(found[2] or found[3], path_map)) + line[found.end() :] if found else line


def _parts(path: str) -> list[str]:
    return [part for part in re.split(r"[\\/]", path) if part]

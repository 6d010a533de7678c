"""Reads the Windows paths of HPC Pack scripts on Linux."""

import re
import shlex
from collections.abc import Mapping

from packhorse.model.spec.systems import WINDOWS_ROOT, linux_path, parts
from packhorse.node.refusals import LaunchError

_WINDOWS_PROGRAM = re.compile(rf"""\s*(?:(["'])((?:{WINDOWS_ROOT.pattern}).*?)\1|((?:{WINDOWS_ROOT.pattern})\S*))""")


def local_path(path: str, path_map: Mapping[str, str]) -> str:
    if not WINDOWS_ROOT.match(path):
        return path.replace("\\", "/")
    if mounted := linux_path(path, path_map):
        return mounted
    root = "\\\\" + "\\".join(parts(path)[:2]) if path.startswith("\\") else parts(path)[0]
    raise LaunchError(f"{path} is a Windows path. Say where it is mounted: cluscfg setparams 'PathMap={root}=/mnt/...'")


def with_local_program(line: str, path_map: Mapping[str, str]) -> str:
    """The shell line, with its first word mapped if that is a UNC or drive path."""
    found = _WINDOWS_PROGRAM.match(line)
    return shlex.quote(local_path(found[2] or found[3], path_map)) + line[found.end() :] if found else line

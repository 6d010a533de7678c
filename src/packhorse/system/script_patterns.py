"""Which files the patterns of a hook's parameter mean, on a node and for `srun` alike."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator

from packhorse.model import text
from packhorse.model.protocol.hooks import Flaw
from packhorse.model.spec.systems import THIS_SYSTEM, System, system_of

MAX_MATCHES = 100
WINDOWS_SUFFIXES = (".cmd", ".bat", ".ps1", ".exe")


def matches(patterns: Iterable[str]) -> Iterator[str]:
    """In Slurm's order, which is backwards. A path or a folder that is missing is passed on, to fail when it is run.

    The paths of the other system are for its own nodes.
    """
    for pattern in patterns:
        if system_of(pattern) is THIS_SYSTEM.other:
            continue
        folder = os.path.dirname(pattern)
        if not _is_pattern(pattern) or not (_is_pattern(folder) or os.path.isdir(folder)):
            yield pattern
        else:
            found = (path for path in glob.glob(pattern) if os.path.isfile(path) and _is_executable(path))
            yield from sorted(found, reverse=True)[:MAX_MATCHES]


def flaws(patterns: Iterable[str], problem: Callable[[str], str]) -> Iterator[Flaw]:
    """Whatever can be told without running anything. `problem` says what is wrong with one script, if anything."""
    for pattern in patterns:
        found = list(matches([text.unescape(pattern)]))
        if not found:
            yield Flaw(f"{pattern} matches no executable file", no_match=True)
        elif len(found) == MAX_MATCHES:
            yield Flaw(f"{pattern} matches {MAX_MATCHES} files or more")
        else:
            yield from (Flaw(f"{text.escape(path)} {cause}") for path in found if (cause := problem(path)))


def _is_executable(path: str) -> bool:
    if THIS_SYSTEM is System.WINDOWS:
        return path.lower().endswith(WINDOWS_SUFFIXES)
    return bool(os.stat(path).st_mode & 0o111)


def _is_pattern(path: str) -> bool:
    return glob.escape(path) != path

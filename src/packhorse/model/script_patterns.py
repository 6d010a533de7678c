"""Which files the patterns of a hook's parameter mean, on a node and for `srun` alike."""

import glob
import os
from collections.abc import Iterable, Iterator

MAX_MATCHES = 100


def matches(patterns: Iterable[str]) -> Iterator[str]:
    """In Slurm's order, which is backwards. A path or a folder that is missing is passed on, to fail when it is run."""
    for pattern in patterns:
        folder = os.path.dirname(pattern)
        if not _is_pattern(pattern) or not (_is_pattern(folder) or os.path.isdir(folder)):
            yield pattern
        else:
            found = (path for path in glob.glob(pattern) if os.path.isfile(path) and os.stat(path).st_mode & 0o111)
            yield from sorted(found, reverse=True)[:MAX_MATCHES]


def _is_pattern(path: str) -> bool:
    return glob.escape(path) != path

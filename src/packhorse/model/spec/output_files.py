"""Output files that several attempts write, such as the one `/stdout` of a whole sweep."""

import re
from enum import IntEnum

_NO_FILE = re.compile(r"|/dev/.*|/proc/.*|nul", re.IGNORECASE)


class Sharing(IntEnum):
    """How an attempt opens an output file."""

    ALONE = 0
    FIRST = 1  # It empties the file for all who share it.
    LATER = 2


def is_file(path: str) -> bool:
    return not _NO_FILE.fullmatch(path)

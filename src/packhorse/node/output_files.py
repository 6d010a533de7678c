"""Keeps an earlier attempt, which may still run on a node that was given up, from writing to its successor's file."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from packhorse.model.protocol.messages import Start
from packhorse.model.spec.output_files import Sharing


def emptied(order: Start, number: int) -> list[bool]:
    """For standard output and standard error, whether this sub-task of the order empties its file."""
    first = number == order.numbers[0]
    return [
        not order.task.append and (role is Sharing.ALONE or (role is Sharing.FIRST and first)) for role in order.sharing
    ]


def opening_order(order: Start) -> list[int]:
    """The three streams. A file that is emptied for other attempts comes first, in case another cannot be opened."""
    roles = [Sharing.ALONE, *order.sharing]
    return sorted(range(3), key=lambda stream: roles[stream] is not Sharing.FIRST)


def renew(paths: Iterable[str]) -> None:
    """Put an empty file in the place of each. Whoever has the old one open then writes to a file without a name."""
    for path in map(os.path.realpath, paths):
        with suppress(OSError):  # In a folder that is closed to the user, it can only be emptied.
            if stat.S_ISREG((old := os.stat(path)).st_mode) and os.access(path, os.W_OK):
                # Windows would keep the name of a file that is deleted while it is open.
                os.rename(path, aside := os.path.join(os.path.dirname(path), f".packhorse-{os.urandom(8).hex()}"))
                os.unlink(aside)
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(old.st_mode)))
                os.chmod(path, stat.S_IMODE(old.st_mode))

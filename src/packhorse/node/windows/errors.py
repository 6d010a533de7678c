"""ctypes and pywin32 report the same failures as different exceptions."""

from collections.abc import Iterator
from contextlib import contextmanager

import pywintypes

from packhorse.node.refusals import LaunchError

FAILURES = (OSError, pywintypes.error)


@contextmanager
def explained(what: str) -> Iterator[None]:
    """A failure of Windows in the block keeps the task from starting. `what` is like "cannot open it"."""
    try:
        yield
    except FAILURES as error:
        raise LaunchError(f"{what}: {str(error.strerror).rstrip('. ')}.") from None

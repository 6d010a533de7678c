"""For clients that must outlast a restart of the head."""

import time
from collections.abc import Callable
from typing import TypeVar

from packhorse.model.errors import Unavailable

Reply = TypeVar("Reply")


def patiently(call: Callable[[], Reply], complain: Callable[[str], None]) -> Reply:
    """For a call that is safe to repeat. It complains once."""
    complained = False
    while True:
        try:
            return call()
        except Unavailable as error:
            if not complained:
                complain(f"{error} Trying again.")
            complained = True
            time.sleep(1)

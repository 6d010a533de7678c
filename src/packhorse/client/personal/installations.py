"""Knows which installation of Packhorse a personal cluster runs from, so that another can take its place.

Daemons go on with the code that they have loaded. But they load more later, and their tasks' commands run it too.
"""

import os
import sys
from contextlib import suppress

import msgspec
from msgspec import Struct

from packhorse.client.home import Home

_PACKAGE = os.path.normpath(os.path.join(__file__, "../../../__init__.py"))
IN_USE = "installation"
SPARE = "spare-installation"
"""The last other one that a command came from. The daemons turn to it if theirs is removed."""


class Installation(Struct, frozen=True):
    python: bytes
    module: bytes
    stamp: tuple[int, int] | None
    """Changes whenever the package is installed again. None if it or its Python has gone."""

    def as_it_is_now(self) -> "Installation":
        return _found(self.python, self.module)

    def is_intact(self) -> bool:
        return self.stamp is not None and self == self.as_it_is_now()

    def is_same(self, other: "Installation | None") -> bool:
        """One environment's Python has several names."""
        if other is None or os.path.dirname(self.python) != os.path.dirname(other.python):
            return False
        return (self.module, self.stamp) == (other.module, other.stamp)


def own() -> Installation:
    """What a daemon would run from if this process started it."""
    return _found(os.fsencode(sys.executable), os.fsencode(_PACKAGE))


def recorded(home: Home, role: str) -> Installation | None:
    with suppress(OSError, msgspec.DecodeError), open(os.path.join(home.run, role), "rb") as file:
        return msgspec.msgpack.decode(file.read(), type=Installation)
    return None


def record(home: Home, role: str, installation: Installation) -> bool:
    """Whether it could be written. That is done in place, where a full disk still has the room of the last record."""
    try:
        with open(os.path.join(home.run, role), "wb") as file:
            file.write(msgspec.msgpack.encode(installation))
    except OSError:
        return False
    return True


def should_take_over(home: Home) -> bool:
    """Whether the daemons' installation has been removed or changed. If it has not, ours is noted as the spare."""
    ours, theirs = own(), recorded(home, IN_USE)
    if ours.is_same(theirs) or ours.stamp is None:
        return False
    if theirs is None or not theirs.is_intact():
        return True
    if not ours.is_same(recorded(home, SPARE)):
        record(home, SPARE, ours)
    return False


def _found(python: bytes, module: bytes) -> Installation:
    try:
        os.stat(python)
        status = os.stat(module)
    except OSError:
        return Installation(python, module, None)
    return Installation(python, module, (status.st_ino, status.st_mtime_ns))

"""Lets MPICH's ranks keep the GPUs and the display of their own node.

Its launcher, Hydra, would lay the whole environment of `mpiexec` over theirs. So it is told to pass on nothing, and the
agent carries that environment instead, less what is true of the first node only.
"""

import binascii
import zlib

from packhorse.model import text
from packhorse.model.desktops import SESSION_VARIABLES
from packhorse.node import gpus

PASSING_NOTHING = {"HYDRA_ENV": "none"}

_OF_ONE_NODE = frozenset((gpus.VISIBLE, gpus.OWN, *gpus.SLURM_VARIABLES, *SESSION_VARIABLES, *PASSING_NOTHING))
_MARK = "#environment "
_MAX_BYTES = 2**22


def pack(environ: bytes) -> str:
    """What goes before a step's line. `environ` is as /proc shows it."""
    return _MARK + binascii.b2a_base64(zlib.compress(environ)).decode()


def unpack(line: str) -> tuple[dict[str, str], str]:
    """The variables that a step's line carries, and the rest of it. Only that may appear in a list of processes."""
    if not line.startswith(_MARK):
        return {}, line
    packed, _, rest = line.removeprefix(_MARK).partition("\n")
    try:
        environ = zlib.decompressobj().decompress(binascii.a2b_base64(packed), _MAX_BYTES)
    except (ValueError, zlib.error):
        return {}, line
    pairs = (entry.partition("=") for entry in text.from_bytes(environ).split("\0"))
    return {name: value for name, _, value in pairs if name and name not in _OF_ONE_NODE}, rest

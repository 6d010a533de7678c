import os
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from packhorse.diagnostics.model import NodeFinding, PairFinding
from packhorse.diagnostics.probing import Probe, built_in, by_pairs, concluded, number, peers, text
from packhorse.model.errors import InvalidRequest


def _check(values: Mapping[str, str]) -> None:
    if not values["path"]:
        raise InvalidRequest("The test sharedfolder needs the folder, as in /path:/scratch.", field="path")


@built_in(
    7,
    "System",
    "Shared Folder",
    text("path", "The folder. It must be given."),
    number("seconds", "How long a node waits in all for the others' files to appear.", 65),
    peers(),
    judge=by_pairs,
    check=_check,
)
def sharedfolder(probe: Probe) -> NodeFinding:
    """Each node can write in a folder, and reads there what the others wrote."""
    folder, own = Path(probe.values["path"]), f".packhorse-test-{secrets.token_hex(8)}"
    patience = float(probe.values["seconds"])

    def read(peer: str, name: str) -> PairFinding:
        nonlocal patience
        while True:
            with suppress(FileNotFoundError):
                if (folder / name).read_text(errors="replace") == name:
                    return PairFinding()
            if patience <= 0:
                return PairFinding(f"What {peer} wrote in {folder} cannot be seen.")
            time.sleep(0.1)  # NFS remembers for a while what a folder held.
            patience -= 0.1

    try:
        try:
            with (folder / own).open("x") as file:
                file.write(own)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            return concluded([f"It cannot write in {folder}: {error.strerror}."])
        return concluded([], peers=probe.try_peers(own, read))
    finally:
        with suppress(OSError):
            (folder / own).unlink()

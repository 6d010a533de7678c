"""`packhorse run --output-dir`: two files for each run, and never in the place of an earlier job's."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from packhorse.model.errors import InvalidRequest, NotAllowed, NotFound, WrongState
from packhorse.model.spec.placeholders import has_placeholder
from packhorse.model.spec.values import Sweep

_OUTPUT_FILE = re.compile(r"(-?[0-9]+)\.(?:out|err)")


def stem(folder: str, indices: Sweep | None) -> str:
    """The path of a run's files, without `.out` or `.err`."""
    if indices is None:
        return os.path.join(folder, "1")
    if has_placeholder(folder):
        raise InvalidRequest("--output-dir names one folder, so it cannot hold a placeholder.")
    return os.path.join(folder, f"{{:0{_width(indices)}}}")


@contextmanager
def reserved(folder: str, indices: Sweep | None) -> Iterator[None]:
    """For the submission of a job. Its first file is made at once, so that it counts while the job still waits."""
    indices = indices or Sweep(1, 1)
    wanted = range(indices.start, indices.end + 1, indices.step)
    Path(folder).mkdir(parents=True, exist_ok=True)
    taken = (name for name in os.listdir(folder) if (found := _OUTPUT_FILE.fullmatch(name)) and int(found[1]) in wanted)
    first = Path(folder, min(taken, default=f"{indices.start:0{_width(indices)}}.out"))
    try:
        first.touch(exist_ok=False)
    except FileExistsError:
        raise InvalidRequest(
            f"{first} is the output of an earlier job. Choose another --output-dir, or remove those files first."
        ) from None
    try:
        yield
    except (InvalidRequest, NotAllowed, NotFound, WrongState):  # After any other error, there may be a job.
        first.unlink()
        raise


def _width(indices: Sweep) -> int:
    return len(str(indices.end))

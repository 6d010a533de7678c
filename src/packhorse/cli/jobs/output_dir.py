"""`packhorse run --output-dir`: two files for each run, and never in the place of an earlier job's."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import msgspec
from msgspec.structs import replace

from packhorse.model.errors import InvalidRequest, NotAllowed, NotFound, WrongState
from packhorse.model.spec import grid
from packhorse.model.spec.placeholders import check_names, has_placeholder, names_in
from packhorse.model.spec.specs import TaskSpec
from packhorse.model.spec.syntaxes import syntax_of
from packhorse.model.spec.values import Sweep

_OUTPUT_FILE = re.compile(r"(-?[0-9]+)\.(?:out|err)")
_RECORD = ".packhorse-runs"
"""Says which run each number in the folder stands for."""


def stem(folder: str, task: TaskSpec) -> str:
    """The path of a run's files, without `.out` or `.err`."""
    if task.sweep is None:
        return os.path.join(folder, "1")
    if has_placeholder(folder):
        raise InvalidRequest("--output-dir names one folder, or one for each value of named parameters, as out/{rate}.")
    if task.grid:
        check_names(folder, grid.names(task))
    return os.path.join(folder, f"{{:0{_width(task.sweep)}}}")


@contextmanager
def reserved(folder: str, task: TaskSpec) -> Iterator[None]:
    """For the submission of a job. Its first file is made at once, so that it counts while the job still waits."""
    indices, folders = task.sweep or Sweep(1, 1), _folders(folder, task)
    own = next(folders)
    Path(own).mkdir(parents=True, exist_ok=True)
    wanted = range(indices.start, indices.end + 1, indices.step)
    taken = (
        Path(each, name)
        for each in chain([own], filter(os.path.isdir, folders))
        for name in sorted(os.listdir(each))
        if (found := _OUTPUT_FILE.fullmatch(name)) and int(found[1]) in wanted
    )
    first = next(taken, Path(own, f"{indices.start:0{_width(indices)}}.out"))
    if task.skip_existing:  # It is meant to go on with an earlier job's work.
        if task.grid or task.inputs:
            _keep_numbering(Path(own, _RECORD), task, first)
        yield
        return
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


def _keep_numbering(record: Path, task: TaskSpec, first: Path) -> None:
    """With other values, a number may stand for another run, whose output would replace that of a finished one."""
    runs = TaskSpec("", sweep=task.sweep, grid=task.grid, inputs=task.inputs)
    if first.exists():
        try:
            earlier = msgspec.convert(json.loads(record.read_bytes()), TaskSpec)
        except (FileNotFoundError, ValueError):
            earlier = None
        if earlier == runs:
            return
        if not (earlier and _numbered_alike(earlier, runs)):
            raise InvalidRequest(
                f"{first} is the output of an earlier job, whose numbers may stand for other runs. "
                "Choose another --output-dir. What is finished will still be skipped."
            )
        runs = max(earlier, runs, key=_count)
    record.write_text(json.dumps(msgspec.to_builtins(runs)))


def _numbered_alike(one: TaskSpec, other: TaskSpec) -> bool:
    numbers = range(1, min(_count(one), _count(other)) + 1)
    return all(grid.point_of(one, number) == grid.point_of(other, number) for number in numbers)


def _count(task: TaskSpec) -> int:
    return task.sweep.count if task.sweep else 1


def _folders(pattern: str, task: TaskSpec) -> Iterator[str]:
    """One for each point of the axes that the pattern names."""
    axes = tuple(axis for axis in task.grid if names_in(pattern).intersection(axis.names))
    count = math.prod(axis.count for axis in axes)
    part = replace(task, grid=axes, sweep=Sweep(1, count))
    for number in range(1, count + 1):
        yield syntax_of(part).fill(pattern, number, grid.point_of(part, number)) if axes else pattern


def _width(indices: Sweep) -> int:
    return len(str(indices.end))

"""Output files that several runs write, such as the one `/stdout` of a whole sweep."""

import re
from enum import IntEnum

from packhorse.model.placeholders import has_placeholder
from packhorse.model.specs import TaskSpec
from packhorse.model.states import Syntax

_NO_FILE = re.compile(r"|/dev/.*|/proc/.*|nul", re.IGNORECASE)
_OF_ONE_RUN = re.compile(
    r"%(CCP_TASK(INSTANCEID|SYSTEMID|CONTEXT)|PACKHORSE_(INDEX|ATTEMPT))%|(?<!\^)(\^\^)*\*", re.IGNORECASE
)
_OF_ONE_ELEMENT = re.compile(r"(?<!%)(%%)*%\d*[ajJ]")


class Sharing(IntEnum):
    """How a run opens an output file."""

    ALONE = 0
    FIRST = 1  # It empties the file for all who share it.
    LATER = 2


def is_file(path: str) -> bool:
    return not _NO_FILE.fullmatch(path)


def differs_by_subtask(spec: TaskSpec, path: str) -> bool:
    if spec.syntax is Syntax.HPC_PACK:
        return bool(_OF_ONE_RUN.search(path) or (_OF_ONE_RUN.search(spec.workdir) and "%" in spec.workdir))
    return spec.syntax is Syntax.NATIVE and has_placeholder(path)


def differs_by_task(spec: TaskSpec, path: str) -> bool:
    """Whether two tasks that give this path may yet mean different files."""
    return spec.syntax is Syntax.HPC_PACK and "%" in path + spec.workdir


def differs_by_element(spec: TaskSpec, path: str) -> bool:
    return spec.syntax is not Syntax.SLURM or ("\\" not in path and bool(_OF_ONE_ELEMENT.search(path)))

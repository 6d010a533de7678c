"""The rules of each `Syntax`: what a task's text means, and what else follows from the commands that it came by."""

import re
from collections.abc import Mapping

from packhorse.model.spec import grid, placeholders
from packhorse.model.spec.grid import Point
from packhorse.model.spec.specs import TaskSpec
from packhorse.model.spec.states import Syntax, TaskType

_OF_ONE_RUN = re.compile(
    r"%(CCP_TASK(INSTANCEID|SYSTEMID|CONTEXT)|PACKHORSE_(INDEX|ATTEMPT))%|(?<!\^)(\^\^)*\*", re.IGNORECASE
)
_OF_ONE_ELEMENT = re.compile(r"(?<!%)(%%)*%\d*[ajJ]")


class Rules:
    """A task's text, taken literally. Each syntax overrides what it reads otherwise."""

    names_inputs = False
    """Whether its placeholders can stand for a sub-task's input."""
    has_client_paths = False
    """The client added its own folder and variables, which a node of the other system must translate."""
    has_windows_paths = False
    """Whether its paths may have backslashes, drives and `~`, even on Linux."""
    makes_output_folders = False
    """Whether the folder of an output file is made if it is missing."""
    sizes_thread_pools = False
    """Whether it gets OMP_NUM_THREADS and its kin. Scripts for Slurm and HPC Pack expect to find those unset."""
    is_slurm_job = False
    """Whether it is a job or step of Slurm's, which needs Linux, sees the SLURM_* variables and has their layout."""

    def __init__(self, spec: TaskSpec) -> None:
        self._spec = spec

    def fill(self, text: str, number: int, point: Point) -> str:
        """`text` as sub-task `number` sees it."""
        return text

    def expand(self, text: str, variables: Mapping[str, str]) -> str:
        """A command or a folder, with the variables that it names."""
        return text

    def path(self, pattern: str, variables: Mapping[str, str]) -> str:
        """The same for the file of a stream."""
        return self.expand(pattern, variables)

    def command(self, number: int, point: Point, variables: Mapping[str, str]) -> str | list[str]:
        """The command of a sub-task. Where a shell will read it, a value is passed as a variable and so stays data."""
        has_data = bool(point) and self.names_inputs

        def filled(text: str, is_script: bool) -> str:
            if is_script and has_data:
                return placeholders.fill_script(self._spec, text, number, point)
            return self.expand(self.fill(text, number, point), variables)

        if isinstance(command := self._spec.command, str):
            return filled(command, True)
        script_at = placeholders.script_position(command) if has_data else None
        return [filled(word, position == script_at) for position, word in enumerate(command)]

    def environment(self, home: str) -> dict[str, str]:
        """What it adds to the user's level of variables."""
        return {}

    def differs_by_subtask(self, path: str) -> bool:
        return False

    def differs_by_task(self, path: str) -> bool:
        """Whether two tasks that give this path may yet mean different files."""
        return False

    def differs_by_element(self, path: str) -> bool:
        return True


class _Native(Rules):
    names_inputs = has_client_paths = sizes_thread_pools = True

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__(spec)
        self.makes_output_folders = bool(spec.grid)

    def fill(self, text: str, number: int, point: Point) -> str:
        if self._spec.type is TaskType.BASIC or "{" not in text:
            return text
        return placeholders.fill_braces(self._spec, text, number, point)

    def differs_by_subtask(self, path: str) -> bool:
        return placeholders.has_placeholder(path, grid.names(self._spec))


class _HpcPack(Rules):
    has_windows_paths = True

    def fill(self, text: str, number: int, point: Point) -> str:
        if self._spec.type is TaskType.BASIC or ("*" not in text and "^" not in text):
            return text
        return placeholders.fill_asterisks(text, self._spec.index(number))

    def expand(self, text: str, variables: Mapping[str, str]) -> str:
        return placeholders.expand_variables(text, variables)

    def environment(self, home: str) -> dict[str, str]:
        return {"USERPROFILE": home}

    def differs_by_subtask(self, path: str) -> bool:
        workdir = self._spec.workdir
        return bool(_OF_ONE_RUN.search(path) or (_OF_ONE_RUN.search(workdir) and "%" in workdir))

    def differs_by_task(self, path: str) -> bool:
        return "%" in path + self._spec.workdir


class _Slurm(Rules):
    is_slurm_job = makes_output_folders = True

    def path(self, pattern: str, variables: Mapping[str, str]) -> str:
        return pattern and placeholders.fill_slurm_path(pattern, variables)

    def differs_by_element(self, path: str) -> bool:
        return "\\" not in path and bool(_OF_ONE_ELEMENT.search(path))


_RULES: dict[Syntax, type[Rules]] = {Syntax.NATIVE: _Native, Syntax.HPC_PACK: _HpcPack, Syntax.SLURM: _Slurm}


def syntax_of(spec: TaskSpec) -> Rules:
    return _RULES[spec.syntax](spec)

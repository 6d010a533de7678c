"""Renders a task's command or a hook's script as a Windows command line. It makes no call to Windows."""

import ntpath
import re
from collections.abc import Callable, Mapping, Sequence
from subprocess import list2cmdline

from msgspec import Struct
from msgspec.structs import replace

from packhorse.model import placeholders
from packhorse.model.specs import TaskSpec
from packhorse.model.states import Syntax
from packhorse.node.refusals import LaunchError

MAX_LINE = 8191
"""cmd.exe's own limit."""

_LINE_VARIABLE = "PACKHORSE_BATCH_LINE"
_TOKENS = re.compile(r'\{\{\}\}|\{\}|"')
_INERT = re.compile(r"[\w.:\\/-]+")
_UNQUOTABLE = re.compile(r'["\r\n]')
_BACK_TO_THE_SHARE = '(if /i "%CD%"=="%SystemRoot%" pushd "%CCP_WORKDIR%")& (if errorlevel 1 exit 1)& '
"""Should cmd.exe have left a UNC folder all the same, the line must not run in the Windows folder."""
_INTERPRETERS = ("cmd", "powershell", "pwsh")


class Command(Struct, frozen=True):
    line: str
    variables: dict[str, str] = {}
    """Those that the line refers to."""
    cmd_on_share: bool = False
    """cmd.exe reads it, in a UNC folder."""


class Renderer:
    def __init__(self, system_folder: str, is_file: Callable[[str], bool]) -> None:
        self._cmd = ntpath.join(system_folder, "cmd.exe")
        self._powershell = ntpath.join(system_folder, r"WindowsPowerShell\v1.0\powershell.exe")
        self._is_file = is_file

    def task(
        self, spec: TaskSpec, number: int, value: str | None, variables: Mapping[str, str], folder: str
    ) -> Command:
        """`value` is the sub-task's input. `variables` are named in upper case."""
        if isinstance(spec.command, str):  # cmd.exe expands %NAME% itself.
            line = spec.command if value is None else _referring_to_input(spec, spec.command, value)
            return self._shell(placeholders.fill(spec, line, number), folder)
        words = list(placeholders.fill_command(spec, number, value))
        if spec.syntax is Syntax.HPC_PACK:
            words = [placeholders.expand_variables(word, variables) for word in words]
        if value is not None and any(value in word for word in words[1:]):
            _check_interpreter(words, value)
        return self.program(self._find(words[0], variables, folder), words[1:], folder)

    def program(self, path: str, arguments: Sequence[str], folder: str) -> Command:
        """Each argument arrives as it is."""
        suffix = ntpath.splitext(path)[1].lower()
        if suffix == ".ps1":
            options = "-NoProfile", "-NonInteractive", "-ExecutionPolicy", "Bypass", "-File"
            return Command(list2cmdline([self._powershell, *options, path, *arguments]))
        if suffix not in (".cmd", ".bat"):
            return Command(f'"{path}" {list2cmdline(arguments)}'.rstrip())
        if any(map(_UNQUOTABLE.search, arguments)):
            raise LaunchError(f"cmd.exe cannot pass a double quote or a line break to the batch file {path}.")
        # cmd.exe expands variables once, so a % that arrives in one stays as it is.
        line = " ".join([f'"{path}"', *(word if _INERT.fullmatch(word) else f'"{word}"' for word in arguments)])
        _check_length(line)
        return replace(self._shell(f"%{_LINE_VARIABLE}%", folder, "/d /v:off"), variables={_LINE_VARIABLE: line})

    def _shell(self, line: str, folder: str, options: str = "/d") -> Command:
        if re.search("[\r\n]", line.strip()):
            raise LaunchError("cmd.exe would run only the first line of its command. Join the lines with &&.")
        on_share = folder.startswith("\\\\")
        _check_length(whole := f'"{self._cmd}" {options} /s /c "{_BACK_TO_THE_SHARE * on_share}{line.strip()}"')
        return Command(whole, cmd_on_share=on_share)

    def _find(self, name: str, variables: Mapping[str, str], folder: str) -> str:
        """Windows would search the node manager's PATH, and not the task's."""
        suffixes = [suffix for suffix in variables.get("PATHEXT", ".COM;.EXE;.BAT;.CMD").lower().split(";") if suffix]
        on_path = [] if ntpath.dirname(name) else variables.get("PATH", "").replace('"', "").split(";")
        for place in ("", *filter(None, on_path)):
            for suffix in ("", *suffixes) if ntpath.splitext(name)[1] else suffixes:
                if self._is_file(path := ntpath.normpath(ntpath.join(folder, place, name + suffix))):
                    return path
        advice = " or on the task's PATH. A command that is built into cmd.exe needs `cmd /c` before it" * bool(on_path)
        raise LaunchError(f"cannot run {name}: there is no such program in {folder}{advice}.", 9009)


def _referring_to_input(spec: TaskSpec, line: str, value: str) -> str:
    """Each `{}` becomes a reference to the input's variable, inside quotes, where cmd.exe takes it for data."""
    quoted = False

    def refer(token: re.Match[str]) -> str:
        nonlocal quoted
        quoted ^= token[0] == '"'
        if token[0] != "{}":
            return token[0]
        if _UNQUOTABLE.search(value):
            raise LaunchError("an input with a double quote or a line break cannot stay data in cmd.exe. Use a list.")
        reference = f"%{placeholders.INPUT_VARIABLE}%" * bool(value)
        return reference if quoted else f'"{reference}"'

    return _TOKENS.sub(refer, line) if spec.syntax is Syntax.NATIVE else line


def _check_interpreter(words: list[str], value: str) -> None:
    name = ntpath.splitext(ntpath.basename(words[0]))[0].lower()
    if name in _INTERPRETERS and "-file" not in map(str.lower, words) and not _INERT.fullmatch(value.replace(" ", "")):
        raise LaunchError(f"{name} would take its input for code. Read the variable {placeholders.INPUT_VARIABLE}.")


def _check_length(line: str) -> None:
    if len(line) > MAX_LINE:
        raise LaunchError(f"its command line has {len(line):,} characters, and cmd.exe takes {MAX_LINE:,}.")

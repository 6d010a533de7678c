"""`job check`: what stands between a job file and a run on Linux nodes. It judges the text alone, and asks no head."""

import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from packhorse.hpcpack.jobfiles import load_job
from packhorse.hpcpack.layouts import print_fields
from packhorse.hpcpack.syntax import Arguments
from packhorse.hpcpack.xml.jobxml import JobFile
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.checks import checked_job, checked_task
from packhorse.model.spec.specs import TaskSpec
from packhorse.model.spec.syntaxes import syntax_of
from packhorse.model.text import plural

_ROOT = re.compile(r"\\\\+[^\\/]+(?:[\\/]+[^\\/]+)?|[A-Za-z]:(?=[\\/]|$)")
_EMBEDDED_PATH = re.compile(r"""(?<![\w\\])(?:\\\\[\w.$-]+\\|[A-Za-z]:(?:\\|/(?!/)))[^\s"';]*""")
_WORD = re.compile(r""""([^"]*)"|'([^']*)'|(&&?|\|\|?|[;()\n])|(\d?[<>]+&?|[^\s"'&|;()<>]+)""")
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")
_REDIRECTION = re.compile(r"\d?[<>]+&?")
_RELATIVE_PATH = re.compile(r"(?<![^\s<>=])[\w.%*-]+(?:\\[\w.%*-]+)+")
_NULL_DEVICE = re.compile(r"[<>]\s*nul:?(?![^\s&|)])", re.IGNORECASE)
_WINDOWS_VARIABLE = re.compile(
    "%(?:cd|date|time|random|errorlevel|temp|tmp|windir|systemroot|systemdrive|comspec|appdata|localappdata"
    "|programdata|programfiles)%",
    re.IGNORECASE,
)
_WINDOWS_FILE = re.compile(r"\.(exe|bat|cmd|ps1|vbs|msi)\Z", re.IGNORECASE)
"""Not .com, which among a launcher's arguments is a host."""
_WINDOWS_PROGRAM = re.compile(
    "cmd|powershell|cscript|wscript|msiexec|copy|xcopy|robocopy|del|erase|ren|move|md|rd|call|start|setx|reg|sc|net"
    "|wmic|ipconfig|tasklist|taskkill|findstr|systeminfo|icacls|ver|cls|pause|notepad|@\\w+",
    re.IGNORECASE,
)
_OTHER_MEANINGS = {
    "ping": (r"-n", "ping -n takes no count on Linux, so it never ends"),
    "set": (r"\w+=.*", "set NAME=value is cmd's; the shell has export"),
    "dir": (r"/[a-z]", "dir has other options on Linux"),
    "cd": (r"/d", "cd /d is cmd's"),
    "timeout": (r"/t", "timeout /t is Windows's; Linux has sleep"),
    "type": (r".*\.\w+", "type prints no file on Linux; cat does"),
    "if": (r"exist|errorlevel|defined", "this form of if is cmd's"),
    "for": (r"/[a-z]|%%?[a-z]", "this form of for is cmd's"),
}
_LAUNCHERS = ("mpiexec", "mpirun")

Findings = dict[str, list[str]]

_READY, _PATH_MAP, _WINDOWS = "Runs As It Is", "Needs PathMap", "Needs Windows"
_UNMAPPED, _REFUSED, _NO_EFFECT = "Needs Editing", "Refused", "No Effect"


def check(arguments: Arguments) -> None:
    refused = 0
    for position, path in enumerate(arguments.operands):
        try:
            found = findings(load_job(path))
        except InvalidRequest as error:
            found = {_REFUSED: [str(error).removeprefix(f"{path}: ")]}
        refused += _REFUSED in found
        if position:
            print()
        print_fields({"File": path} | {heading: "\n".join(lines) for heading, lines in found.items()})
    if refused:
        print(end="", flush=True)
        raise InvalidRequest(f"{plural(refused, 'file')} of {len(arguments.operands):,} cannot be submitted.")


def findings(file: JobFile) -> Findings:
    """Lines by heading, for the headings that have any."""
    found: Findings = {heading: [] for heading in (_REFUSED, _READY, _PATH_MAP, _WINDOWS, _UNMAPPED)}
    try:
        checked_job(replace(file.spec, template="Default"))  # Only a head knows its templates.
    except InvalidRequest as error:
        found[_REFUSED].append(str(error))
    found[_UNMAPPED] += (f"The job: {line}" for line in _paths_in_variables(file.spec.env))
    for number, task in enumerate(file.tasks, start=1):
        label = f"Task {number} ({task.name})" if task.name else f"Task {number}"
        obstacles = list(_obstacles(task, file.spec.env))
        for heading, line in obstacles:
            found[heading].append(line if heading == _PATH_MAP else f"{label}: {line}")
        if not obstacles:
            found[_READY].append(label)
    found[_NO_EFFECT] = file.notes
    return {heading: list(dict.fromkeys(lines)) for heading, lines in found.items() if lines}


def _obstacles(task: TaskSpec, job_variables: Mapping[str, str | None]) -> Iterator[tuple[str, str]]:
    try:
        checked_task(task)
    except InvalidRequest as error:
        yield _REFUSED, str(error)
    if not syntax_of(task).has_windows_paths or not isinstance(task.command, str):
        return
    commands = _commands(task.command)
    program = commands[0][0] if commands else ""
    for path in (task.workdir, task.stdin, task.stdout, task.stderr, program):
        if root := _ROOT.match(path):
            yield _PATH_MAP, root[0]
    for command in commands:
        if reason := _why_windows(*command):
            yield _WINDOWS, reason
    for path in _EMBEDDED_PATH.findall(task.command.replace(program, "", 1)):
        yield _UNMAPPED, f"PathMap does not apply to the argument {path}"
    if "\\" in program and not _ROOT.match(program) and not _WINDOWS_FILE.search(program):
        yield _UNMAPPED, f"the shell does not take the backslashes in {program} as separators"
    unquoted = _QUOTED.sub("''", task.command.replace(program, "''", 1))
    for path in _RELATIVE_PATH.findall(unquoted):
        yield _UNMAPPED, f"the shell does not take the backslashes in {path} as separators"
    if _NULL_DEVICE.search(unquoted):
        yield _UNMAPPED, "NUL is an ordinary file on Linux, which has /dev/null"
    defined = {f"%{name.lower()}%" for name in (*job_variables, *task.env)}
    for text in (task.command, task.workdir, task.stdin, task.stdout, task.stderr):
        for variable in _WINDOWS_VARIABLE.findall(text):
            if variable.lower() not in defined:
                yield _UNMAPPED, f"Linux does not set {variable}"
    yield from ((_UNMAPPED, line) for line in _paths_in_variables(task.env))


def _paths_in_variables(variables: Mapping[str, str | None]) -> Iterator[str]:
    for name, value in variables.items():
        if path := _EMBEDDED_PATH.search(value or ""):
            yield f"PathMap does not apply to {path[0]} in the variable {name}"


def _commands(line: str) -> list[list[str]]:
    """The words of each simple command. A backslash is no escape here, since the line was written for cmd."""
    commands: list[list[str]] = []
    at_start, redirected = True, False
    for double_quoted, single_quoted, operator, bare in _WORD.findall(line):
        word = double_quoted or single_quoted or bare
        if operator:
            at_start = True
        elif redirected or _REDIRECTION.fullmatch(bare):
            redirected = not redirected
        elif not at_start:
            commands[-1].append(word)
        elif not re.match(r"\w+=", word):
            commands.append([word])
            at_start = False
    return commands


def _why_windows(program: str, *words: str) -> str | None:
    name = re.split(r"[\\/]", program)[-1]
    if _WINDOWS_PROGRAM.fullmatch(program) or name.lower().endswith(".com"):
        return f"{name} is a Windows program"
    programs = (name, *words) if name.lower() in _LAUNCHERS else (name,)
    for word in programs:
        if _WINDOWS_FILE.search(word):
            return f"{word} is a Windows program"
    if name.lower() in _OTHER_MEANINGS:
        pattern, reason = _OTHER_MEANINGS[name.lower()]
        if any(re.fullmatch(pattern, word, re.IGNORECASE) for word in words):
            return reason
    return None

"""Fills in the placeholders of a sub-task: HPC Pack's `*` and `%NAME%`, Slurm's `%j`, and our own `{}`."""

import os
import re
from collections.abc import Callable, Mapping

from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.specs import TaskSpec

INPUT_VARIABLE = "PACKHORSE_INPUT"
_PARTS: dict[str, tuple[str, Callable[[str], str]]] = {
    "{}": (INPUT_VARIABLE, str),
    "{.}": (f"{INPUT_VARIABLE}_ROOT", lambda path: os.path.splitext(path)[0]),
    "{/}": (f"{INPUT_VARIABLE}_NAME", lambda path: _split(path)[1]),
    "{//}": (f"{INPUT_VARIABLE}_FOLDER", lambda path: _split(path)[0] or "."),
    "{/.}": (f"{INPUT_VARIABLE}_STEM", lambda path: os.path.splitext(_split(path)[1])[0]),
}
"""The placeholders for an input and its parts, each with the variable that a shell reads it from."""
INPUT_VARIABLES = tuple(variable for variable, _ in _PARTS.values())
# Neither a shell's ${#} nor a template's {{.}} is one of them.
_OF_GNU_PARALLEL = r"(?<![${])\{(?:\.|//?|/\.|#)\}"

_ASTERISKS = re.compile(r"\^([*^])|\*+")
_BRACES = re.compile(r"\{\{\}\}|\{(?::(0?[0-9]{1,2})d?)?\}|" + _OF_GNU_PARALLEL)
_PERCENT = re.compile(r"%([^\W\d][\w.()-]+)%")
_SLURM_FIELD = re.compile("%([0-9]{0,2})([%AaJjNnstux])")
_SHELL_TOKENS = re.compile(_OF_GNU_PARALLEL + r"|\{\{\}\}|\{\}|\$?\(\(|\$\(|<<<?|\\[^{]|.", re.DOTALL)
_OPTION_WITH_VALUE = re.compile("[-+][a-zA-Z]*[oO]|--rcfile|--init-file")
_SHELLS = frozenset({"sh", "bash", "dash", "ksh", "zsh"})


def fill_asterisks(text: str, index: int) -> str:
    return _ASTERISKS.sub(lambda found: found[1] or str(index).zfill(len(found[0])), text)


def fill_braces(text: str, number: int, index: int, value: str | None) -> str:
    return _BRACES.sub(lambda found: _brace_value(found, number, index, value), text)


def input_variables(spec: TaskSpec, value: str) -> dict[str, str]:
    """The variable with a sub-task's input, and those with the parts of it that the command names."""
    command = spec.command if isinstance(spec.command, str) else " ".join(spec.command)
    return {name: part(value) for mark, (name, part) in _PARTS.items() if mark == "{}" or mark in command}


def parts_named(text: str) -> list[str]:
    """The placeholders in `text` that stand for a part of the input."""
    return [found[0] for found in _BRACES.finditer(text) if found[0] in _PARTS and found[0] != "{}"]


def has_placeholder(text: str) -> bool:
    return any(found[0] != "{{}}" for found in _BRACES.finditer(text))


def expand_variables(text: str, variables: Mapping[str, str]) -> str:
    """Replace each defined `%NAME%`, in one pass. As in cmd, the name's letter case need not match."""
    pieces, position = [], 0
    while found := _PERCENT.search(text, position):
        name = found[1]
        value = variables.get(name)
        if value is None:
            value = next((item for key, item in variables.items() if key.upper() == name.upper()), None)
        # The closing sign of an undefined name may be the opening sign of a defined one.
        end = found.end() - (value is None)
        pieces.append(text[position:end] if value is None else text[position : found.start()] + value)
        position = end
    return "".join(pieces) + text[position:]


def fill_slurm_path(pattern: str, variables: Mapping[str, str]) -> str:
    """The file that a pattern such as `out-%A_%3a.txt` names. As in Slurm, a backslash switches the fields off."""
    job, step = variables.get("SLURM_JOB_ID", ""), variables.get("SLURM_STEP_ID")
    fields = {
        "%": "%",
        "A": variables.get("SLURM_ARRAY_JOB_ID", job),
        "a": variables.get("SLURM_ARRAY_TASK_ID", "4294967294"),
        "J": f"{job}.{step}" if step else job,
        "j": job,
        "N": variables.get("SLURMD_NODENAME", ""),
        "n": variables.get("SLURM_NODEID", "0"),
        "s": step or "batch",
        "t": variables.get("SLURM_PROCID", "0"),
        "u": variables.get("SLURM_JOB_USER", ""),
        "x": variables.get("SLURM_JOB_NAME", ""),
    }

    def fill_field(found: re.Match[str]) -> str:
        first, dot, rest = fields[found[2]].partition(".")
        if found[2] in "AaJjnst" and first.isdigit():
            first = first.zfill(min(int(found[1] or 0), 10))
        return first + dot + rest

    return pattern.replace("\\", "") if "\\" in pattern else _SLURM_FIELD.sub(fill_field, pattern)


def _split(path: str) -> tuple[str, str]:
    """As `dirname` and `basename` do it: the name of `a/b/` is `b`."""
    return os.path.split(path.rstrip("/" + os.sep) or path)


def _brace_value(found: re.Match[str], number: int, index: int, value: str | None) -> str:
    if found[0] == "{{}}":
        return "{}"
    if found[0] == "{#}":
        return str(number)
    if found[0] in _PARTS:
        return _PARTS[found[0]][1](str(index) if value is None else value)
    return format(index, found[1])


def script_position(words: list[str]) -> int | None:
    """Which word is the script, if the words run `sh -c SCRIPT` or the like, perhaps behind `env` or `nice`."""
    in_shell = takes_script = False
    for position, word in enumerate(words):
        if in_shell and word[:1] in ("-", "+"):
            takes_script = takes_script or bool(re.fullmatch("-[a-zA-Z]*c[a-zA-Z]*", word))
        elif in_shell and _OPTION_WITH_VALUE.fullmatch(words[position - 1]):
            continue
        elif takes_script:
            return position
        else:
            in_shell = word.rpartition("/")[2] in _SHELLS
    return None


def refer_to_input(script: str) -> str:
    """Replace each `{}` and its kin with a reference to its variable that suits the quotes around it."""
    references = {"": '"${%s}"', '"': "${%s}", "'": "'\"${%s}\"'"}
    pieces, previous = [], " "
    stack = [""]  # What is open, innermost last. Quoting starts afresh inside $( ) and backquotes.
    for token in _SHELL_TOKENS.findall(script):
        inside = stack[-1]
        quote = inside if inside in references else ""
        if token in _PARTS and ("((" in stack or "<<" in stack):
            raise InvalidRequest(
                f"{token} cannot stay data in shell arithmetic or after a here-document. Use ${INPUT_VARIABLE} there."
            )
        pieces.append(references[quote] % _PARTS[token][0] if token in _PARTS else token)
        if inside in ("'", "#"):
            stack = stack[:-1] if token[-1] == {"'": "'", "#": "\n"}[inside] else stack
        elif token == inside and token in ('"', "`"):
            stack.pop()
        elif token in ("`", "$(", "$((") or (not quote and token in ("'", '"', "(", "((", "<<")):
            stack.append(token.removeprefix("$"))
        elif not quote and token == "#" and previous[-1].isspace():
            stack.append(token)
        elif token == ")" and inside in ("(", "(("):
            stack[-1:] = ["("] if inside == "((" else []
        previous = token
    return "".join(pieces)

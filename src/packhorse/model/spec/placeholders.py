"""Fills in the placeholders of a sub-task: HPC Pack's `*` and `%NAME%`, Slurm's `%j`, and our own `{}` and `{NAME}`."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from functools import cache, lru_cache

from packhorse.model.errors import InvalidRequest
from packhorse.model.spec import grid
from packhorse.model.spec.grid import INPUT, Point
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
_NAMED = (
    rf"(?<!\$)(?:\{{\{{(?P<escaped>{grid.NAME})\}}\}}|\{{(?P<name>{grid.NAME})(?::(?P<width>0?[0-9]{{1,2}})d?)?\}})"
)
"""`{rate}`, `{seed:04}` or the escape `{{rate}}`, but not a shell's `${rate}`."""
AWK_WORDS = ("print", "printf", "next", "exit", "getline", "nextfile")
_PERCENT = re.compile(r"%([^\W\d][\w.()-]+)%")
_SLURM_FIELD = re.compile("%([0-9]{0,2})([%AaJjNnstux])")
_SHELL_TOKENS = r"\$?\(\(|\$\(|<<<?|\\[^{]|."
_OPTION_WITH_VALUE = re.compile("[-+][a-zA-Z]*[oO]|--rcfile|--init-file")
_SHELLS = frozenset({"sh", "bash", "dash", "ksh", "zsh"})


def fill_asterisks(text: str, index: int) -> str:
    return _ASTERISKS.sub(lambda found: found[1] or str(index).zfill(len(found[0])), text)


@cache
def braces(*, named: bool, in_shell: bool = False) -> re.Pattern[str]:
    """Our placeholders. Only a task with a grid has `named` ones, and other tasks need not compile those."""
    choices = [_BRACES.pattern, *([_NAMED] if named else []), *([_SHELL_TOKENS] if in_shell else [])]
    return re.compile("|".join(choices), re.DOTALL)


def fill_braces(spec: TaskSpec, text: str, number: int, point: Point) -> str:
    return braces(named=bool(spec.grid)).sub(lambda found: brace_value(found, spec, number, point), text)


def point_variables(spec: TaskSpec, point: Point) -> dict[str, str]:
    """The variables with a sub-task's parameters and its input, and with the parts of that which the command names."""
    variables = {grid.variable(name): value for name, value in point.items()} if spec.grid else {}
    if INPUT in point:
        command = spec.command if isinstance(spec.command, str) else " ".join(spec.command)
        variables |= {
            name: part(point[INPUT]) for mark, (name, part) in _PARTS.items() if mark == "{}" or mark in command
        }
    return variables


def data_variable(found: re.Match[str], point: Point) -> str | None:
    """If the placeholder stands for text of the user's, the variable that holds it."""
    if found[0] in _PARTS:
        return _PARTS[found[0]][0] if INPUT in point else None
    name = found["name"] if found.lastgroup else None
    return grid.variable(name) if name in point and not _is_padded(found, point[name]) else None


def check_names(text: str, names: Collection[str]) -> None:
    """Refuse what was probably meant for one of a grid's parameters, and is not."""
    for found in braces(named=True).finditer(text):
        if found[0] in _PARTS and INPUT not in names:
            raise InvalidRequest(
                f"{found[0]} names no parameter. Write one, as in {{{next(iter(names))}}}, or {{#}} for the run's "
                "number. For a pair of braces itself, write {{}}."
            )
        if (word := found["name"]) and word not in names and (meant := _meant(word, names)):
            raise InvalidRequest(
                f"{found[0]} names no parameter. Did you mean {{{meant}}}? To keep it as it is, write {{{{{word}}}}}."
            )
    for title in re.findall(r"(?<![${])\{(\w[^{}]* [^{}]*)\}", text):  # A column as its table spells it.
        if "_" in (name := grid.as_name(title)) and "_" not in title and name in names:
            raise InvalidRequest(f"{{{title}}} names no parameter. Did you mean {{{name}}}?")


def names_in(text: str) -> set[str]:
    """The words in braces, whether or not they name parameters."""
    return {found["name"] for found in braces(named=True).finditer(text) if found["name"]}


def _meant(word: str, names: Collection[str]) -> str | None:
    """The parameter that the word is, or differs from by letter case or one slip of the fingers."""
    if word in names:
        return word
    if word in AWK_WORDS:
        return None
    return next((name for name in names if _is_slip(word.lower(), name.lower())), None)


def _is_slip(one: str, other: str) -> bool:
    if max(len(one), len(other)) < 3:
        return one == other
    while one and one[:1] == other[:1]:
        one, other = one[1:], other[1:]
    swapped = one[1::-1] + one[2:]
    return one[1:] == other[1:] or one[1:] == other or one == other[1:] or swapped == other


def _is_padded(found: re.Match[str], value: str) -> bool:
    return bool(found["width"] and re.fullmatch("-?[0-9]{1,99}", value))


def parts_named(text: str) -> list[str]:
    """The placeholders in `text` that stand for a part of the input."""
    return [found[0] for found in _BRACES.finditer(text) if found[0] in _PARTS and found[0] != "{}"]


def has_placeholder(text: str, names: Collection[str] = ()) -> bool:
    """`names` are those of a grid's parameters."""
    return any(found[0] != "{{}}" for found in _BRACES.finditer(text)) or bool(names and names_in(text) & set(names))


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


def brace_value(found: re.Match[str], spec: TaskSpec, number: int, point: Point) -> str:
    if found[0] == "{{}}":
        return "{}"
    if found[0] == "{#}":
        return str(number)
    if found[0] in _PARTS:
        return _PARTS[found[0]][1](point[INPUT] if INPUT in point else str(spec.index(number)))
    if found[1]:
        return format(spec.index(number), found[1])
    if found["escaped"]:
        return found[0][1:-1] if _meant(found["escaped"], point) else found[0]
    if (value := point.get(found["name"])) is None:
        return found[0]
    return format(int(value), found["width"]) if _is_padded(found, value) else value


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


def fill_script(spec: TaskSpec, script: str, number: int, point: Point) -> str:
    """Like `fill_braces`, but each value becomes a reference to its variable that suits the quotes around it."""
    pieces: list[str] = []
    position = 0
    for found, reference in _places(script, bool(spec.grid)):
        if not (variable := data_variable(found, point)):
            filled = brace_value(found, spec, number, point)
        elif reference:
            filled = reference % variable
        elif found[0] in _PARTS or not grid.NUMBER.fullmatch(filled := point[found["name"]]):
            raise InvalidRequest(
                f"{found[0]} cannot stay data in shell arithmetic or after a here-document. Use ${variable} there."
            )
        pieces += script[position : found.start()], filled
        position = found.end()
    return "".join(pieces) + script[position:]


@lru_cache(8)
def _places(script: str, named: bool) -> list[tuple[re.Match[str], str]]:
    """Each placeholder, with the form of a reference in its place. That is empty where none would be safe."""
    references = {"": '"${%s}"', '"': "${%s}", "'": "'\"${%s}\"'"}
    places, previous = [], " "
    stack = [""]  # What is open, innermost last. Quoting starts afresh inside $( ) and backquotes.
    for found in braces(named=named, in_shell=True).finditer(script):
        token, inside = found[0], stack[-1]
        quote = inside if inside in references else ""
        if token[0] == "{" and token != "{":
            places.append((found, "" if "((" in stack or "<<" in stack else references[quote]))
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
    return places

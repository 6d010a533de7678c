"""The values of the options that place and bind a step's ranks: --distribution, --cpu-bind, --multi-prog and so on."""

import re
import shlex
from collections.abc import Callable
from typing import NamedTuple

from packhorse.model.spec.values import MAX_STEP_TASKS, Binding, BindingLevel, RankCommand
from packhorse.slurm import units

_DISTRIBUTION = re.compile(
    r"(?:(?P<nodes>\*|block|cyclic|arbitrary|hostfile|plane(?:=(?P<plane>\w+))?)"
    r"(?::(?P<sockets>\*|block|f?cyclic)(?::(?:\*|block|f?cyclic))?)?,?)?(?P<pack>(?:no)?pack)?"
)
_LEVELS = {
    **dict.fromkeys(("threads", "thread", "rank"), BindingLevel.THREADS),
    **dict.fromkeys(("cores", "core"), BindingLevel.CORES),
    **dict.fromkeys(("sockets", "socket", "ldoms", "ldom", "rank_ldom"), BindingLevel.SOCKETS),
    **dict.fromkeys(("none", "no", "boards", "board"), None),
}
_HINTS = ("compute_bound", "memory_bound", "multithread", "nomultithread")
_MOST_CPUS = 2**16
_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\\.|[^\s'"\\])+|(\S)""")

Lists = tuple[tuple[int, ...], ...]


class Distribution(NamedTuple):
    plane: int | None = None
    packed: bool = False
    fills_sockets: bool = False
    arbitrary: bool = False


def parse_distribution(plane_size: str, text: str) -> Distribution:
    """`plane_size` is for a `plane` that has none."""
    if not (found := _DISTRIBUTION.fullmatch(text.lower())):
        raise ValueError("expected block, cyclic, plane=SIZE or arbitrary")
    method, plane = found["nodes"] or "", None
    if method.startswith("plane"):
        if not (found["plane"] or plane_size).isdecimal():
            raise ValueError("a plane needs a size")
        plane = units.parse_count(found["plane"] or plane_size)
    return Distribution(
        1 if method == "cyclic" else plane,
        found["pack"] == "pack",
        found["sockets"] == "block",
        method in ("arbitrary", "hostfile"),
    )


def parse_cpu_binding(text: str) -> Binding:
    words, kind, items = _split_binding(text, "(?:map|mask)_(?:cpu|ldom)")
    if unknown := words - _LEVELS.keys() - {"verbose", "v", "quiet", "q"}:
        raise ValueError(f"unrecognized argument {min(unknown)!a}")
    level = next((level for name, level in _LEVELS.items() if name in words), None)
    verbose = bool(words & {"verbose", "v"})
    if kind.endswith("ldom"):
        return Binding(BindingLevel.SOCKETS, verbose=verbose)
    return Binding(level, _lists(kind, items) if kind else (), verbose)


def parse_gpu_binding(text: str) -> Binding | None:
    """None if it asks for the closest, which are not known."""
    words, kind, items = _split_binding(text, "(?:map|mask)_gpu|per_task|single")
    if unknown := words - {"verbose", "none", "closest"}:
        raise ValueError(f"unrecognized argument {min(unknown)!a}")
    if kind == "per_task":
        return Binding(gpus_per_task=units.parse_count(items))
    if kind == "single":
        return Binding(gpus_per_task=1, tasks_per_gpu=units.parse_count(items))
    if kind:
        return Binding(gpu_lists=_lists(kind, items))
    return Binding() if "none" in words else None


def parse_hint(text: str) -> BindingLevel | None:
    if not (words := set(text.lower().split(","))).issubset(_HINTS):
        raise ValueError(f"expected {', '.join(_HINTS)}")
    return None if "multithread" in words else BindingLevel.THREADS


def parse_commands(text: str, more: list[str]) -> list[RankCommand]:
    """The file of --multi-prog. `more` goes after the arguments on each of its lines."""
    commands = []
    for number, line in enumerate(text.replace("\\\n", "").splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        words = list(_WORD.finditer(line))
        if len(words) < 2 or any(word[1] for word in words) or not (ranks := _parse_ranks(words[0][0])):
            raise ValueError(f"line {number} is not ranks, a program and its arguments")
        arguments = [shlex.split(_protect(word[0]))[0] for word in words[1:]]
        commands.append(RankCommand(ranks, arguments + [word.replace("%", "%%") for word in more]))
    if not commands:
        raise ValueError("it names no program")
    return commands


def _protect(word: str) -> str:
    """Doubles each % but those of %t and %o outside single quotes."""
    return re.sub(r"'[^']*'|%(?![to])", lambda found: found[0].replace("%", "%%"), word)


def _parse_ranks(text: str) -> list[tuple[int, int]]:
    if text == "*":
        return [(0, MAX_STEP_TASKS)]
    if not re.fullmatch(r"[0-9]{1,9}(-[0-9]{1,9})?(,[0-9]{1,9}(-[0-9]{1,9})?)*", text):
        return []
    ranges = [(int(item.partition("-")[0]), int(item.rpartition("-")[2])) for item in text.split(",")]
    return ranges if all(first <= last for first, last in ranges) else []


def _split_binding(text: str, kinds: str) -> tuple[set[str], str, str]:
    """Its plain words, and the kind and the items of its list."""
    text = text.lower()
    found = re.search(rf"({kinds})[:=]?((?:(?:0x)?[0-9a-f]+(?:\*[0-9]+)?(?:,|\Z))*)", text)
    rest = text.replace(found[0], "") if found else text
    return set(filter(None, rest.split(","))), found[1] if found else "", found[2].rstrip(",") if found else ""


def _lists(kind: str, items: str) -> Lists:
    """A map has a number for each task, and a mask has bits. `*N` repeats an item."""
    read: Callable[[str], tuple[int, ...]] = _bits if kind.startswith("mask") else _number
    lists: list[tuple[int, ...]] = []
    for item in items.split(","):
        value, _, times = item.partition("*")
        if not value or not (numbers := read(value)) or numbers[-1] >= _MOST_CPUS:
            raise ValueError(f"{kind} cannot have the item {item!a}")
        lists += [numbers] * min(units.parse_count(times or "1"), MAX_STEP_TASKS - len(lists))
    return tuple(lists)


def _bits(mask: str) -> tuple[int, ...]:
    return tuple(bit for bit, digit in enumerate(reversed(f"{int(mask, 16):b}")) if digit == "1")


def _number(text: str) -> tuple[int, ...]:
    return (int(text, 16 if text.startswith("0x") else 10),)

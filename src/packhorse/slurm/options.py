"""Reads options as getopt_long does, from a table that is also the help and the reference page."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from packhorse.model.errors import InvalidRequest

SLURM_VERSION = "22.05.8"
COMMON_OPTIONS = {
    "--scheduler=HOST": "The head to use, instead of CCP_SCHEDULER's or your own.",
    "-V,--version": "Print the version.",
    "--help": "Print this help.",
    "--usage": "Print the first line of it.",
}

_SPELLING = re.compile(r"(?:-(\w),)?--([\w-]+)(\[?=)?.*")
# Ignoring one of these changes no result. A site's profile may set their variables for everyone, so those are noted.
_ADVISORY = (
    "acctg-freq bcast-exclude bell compress core-spec cpu-freq ctld delay-boot disable-status federation future "
    "gpu-bind gpu-freq gres-flags hint hurry local mem-bind network no-bell power profile send-libs sibling "
    "slurmd-debug spread-job switches thread-spec threads threads-per-core use-min-nodes verbose wait-all-nodes"
)
_OFF = ("0", "no", "false", "f")


class Failure(InvalidRequest):
    """An error for which Slurm has an exit status of its own, or which it prints without `error:`."""

    def __init__(self, message: str, exit_status: int = 1, *, bare: bool = False) -> None:
        super().__init__(message)
        self.exit_status, self.bare = exit_status, bare


class Option(NamedTuple):
    short: str | None
    name: str
    marker: str | None
    """`=` if it needs a value, and `[=` if it may have one."""
    supported: bool


class Arguments:
    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        """By long name, in the order given. A repeat replaces the earlier one, and a flag's value is empty."""
        self.ignored: list[str] = []
        """The input variables that are set and have no effect."""
        self.foreign: dict[str, str] = {}
        """The long options that Slurm does not have, which a plugin may."""
        self.operands: list[str] = []

    def set(self, name: str, value: str) -> None:
        earlier = self.values.pop(name, None)
        if name == "mail-type" and earlier is not None:  # The one option whose repeats add up in Slurm.
            value = ",".join(each for each in (earlier, value) if "NONE" not in each.upper().split(","))
        if name in ("me", "user"):  # Two spellings of one filter.
            self.values.pop("user" if name == "me" else "me", None)
        self.values[name] = value

    def last_of(self, *rivals: str) -> str | None:
        return next((name for name in reversed(self.values) if name in rivals), None)

    def over(self, weaker: "Arguments") -> "Arguments":
        """A copy, with the arguments of `weaker` as its defaults."""
        merged = Arguments()
        for name, value in (*weaker.values.items(), *self.values.items()):
            merged.set(name, value)
        merged.foreign, merged.operands = weaker.foreign | self.foreign, self.operands
        merged.ignored = weaker.ignored + self.ignored
        return merged


class Command(Struct, dict=True):
    """`options` maps spellings such as `-J,--job-name=NAME`, `--wait` and `-K,--kill[=N]` to their help.

    `unsupported` lists Slurm's other options, as in `-H,--hold --gres`. `aliases` maps other long names to the table's.
    A command that `submits` stops reading options at its first operand, and takes those of plugins.
    """

    name: str
    operands: str
    about: str
    options: Mapping[str, str]
    unsupported: str = ""
    aliases: Mapping[str, str] = {}
    submits: bool = False

    @property
    def usage(self) -> str:
        return f"{self.name} [OPTION...] {self.operands}".strip()

    def read(self, words: Sequence[str]) -> Arguments:
        """Parse a command line. If it asks for help or the version, print that and exit."""
        arguments = self.parse(words)
        match arguments.last_of("help", "usage", "version"):
            case "help":
                print(self.help())
            case "usage":
                print(f"Usage: {self.usage}")
            case "version":
                from importlib.metadata import version

                print(f"slurm {SLURM_VERSION} (Packhorse {version('packhorse')})")
            case _:
                return arguments
        raise SystemExit(0)

    def parse(self, words: Sequence[str]) -> Arguments:
        arguments, rest = Arguments(), iter(words)
        for word in rest:
            if word == "--":
                arguments.operands += rest
            elif word.startswith("--"):
                self._read_long(word, rest, arguments)
            elif word.startswith("-") and word != "-":
                self._read_cluster(word[1:], rest, arguments)
            else:
                arguments.operands += [word, *rest] if self.submits else [word]
        return arguments

    def from_variables(self, environment: Mapping[str, str], names: Mapping[str, str | None]) -> Arguments:
        """The options that variables give. `names` is a table of `variables`."""
        arguments = Arguments()
        for variable, name in names.items():
            if (value := environment.get(variable)) is None:
                continue
            option = self._long[name] if name else None
            if option and option.supported:
                if value if option.marker == "=" else value.lower() not in _OFF:
                    arguments.set(option.name, value if option.marker else "")
            elif value and value.lower() not in _OFF:
                if option and not self._is_advisory(option):
                    raise self._refusal(f"--{name}, which {variable} sets,")
                arguments.ignored.append(variable)
        return arguments

    def help(self) -> str:
        lines = [f"Usage: {self.usage}", "", self.about, ""]
        for spelling, about in {**self.options, **COMMON_OPTIONS}.items():
            shown = f"    {spelling}" if spelling.startswith("--") else spelling.replace(",", ", ", 1)
            lines.append(f"  {shown:<32} {about}")
        return "\n".join([*lines, "", "This is Packhorse. Slurm's other options are refused by name."])

    def misuse(self, problem: str) -> Failure:
        message = f'{self.name}: {problem}\nTry "{self.name} --help" for more information'
        return Failure(message, 255 if self.submits else 1, bare=True)

    @cached_property
    def _long(self) -> dict[str, Option]:
        helping = ["-h,--help"] if not any(each.startswith("-h,") for each in self.options) else []
        table = {}
        for spellings, supported in (
            (self.unsupported.split(), False),
            ([*COMMON_OPTIONS, *helping, *self.options], True),
        ):
            for spelling in spellings:
                found = _SPELLING.fullmatch(spelling)
                assert found, spelling
                table[found[2]] = Option(found[1], found[2], found[3], supported)
        return table | {alias: table[name] for alias, name in self.aliases.items()}

    @cached_property
    def _short(self) -> dict[str | None, Option]:
        return {option.short: option for option in sorted(self._long.values(), key=lambda each: each.supported)}

    def _is_advisory(self, option: Option) -> bool:
        # A wckey only labels a new job, but it would narrow what scancel cancels.
        return option.name in _ADVISORY.split() or (option.name == "wckey" and self.submits)

    def _read_long(self, word: str, rest: Iterator[str], arguments: Arguments) -> None:
        typed, equals, value = word[2:].partition("=")
        names = [typed] if typed in self._long else sorted(name for name in self._long if name.startswith(typed))
        if not names and self.submits:
            arguments.foreign[typed] = value
            return
        if not names:
            raise self.misuse(f"unrecognized option '{word}'")
        if len({self._long[name] for name in names}) > 1:
            raise self.misuse(f"option '--{typed}' is ambiguous; possibilities: '--" + "' '--".join(names) + "'")
        option = self._long[names[0]]
        if not option.supported:
            raise self._refusal(f"--{option.name}")
        if equals and option.name == "exclusive" and not option.marker:  # The one flag with values in Slurm alone.
            raise self._refusal(word)
        if equals and not option.marker:
            raise self.misuse(f"option '--{option.name}' doesn't allow an argument")
        if not equals and option.marker == "=":
            value = self._next(rest, f"option '--{option.name}' requires an argument")
        arguments.set(option.name, value)

    def _read_cluster(self, letters: str, rest: Iterator[str], arguments: Arguments) -> None:
        for position, letter in enumerate(letters, 1):
            if (option := self._short.get(letter)) is None:
                raise self.misuse(f"invalid option -- '{letter}'")
            if not option.supported:
                raise self._refusal(f"-{letter} (--{option.name})")
            value = letters[position:] if option.marker else ""
            if not value and option.marker == "=":
                value = self._next(rest, f"option requires an argument -- '{letter}'")
            arguments.set(option.name, value)
            if option.marker:
                return

    def _next(self, rest: Iterator[str], problem: str) -> str:
        if (word := next(rest, None)) is None:
            raise self.misuse(problem)
        return word

    def _refusal(self, what: str) -> Failure:
        advice = f"`{self.name} --help` lists the options that are."
        return Failure(f"{what} is not supported by Packhorse. {advice}", 255 if self.submits else 1)


def unsupported(what: str, advice: str = "") -> Failure:
    """The refusal of a value, a field or a subcommand that real Slurm takes."""
    return Failure(f"{what} is not supported by Packhorse. {advice}".rstrip())

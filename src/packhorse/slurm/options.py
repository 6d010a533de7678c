"""Reads options as getopt_long does, and input variables, from the rows in `tables`."""

import os
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from msgspec import Struct

from packhorse.model.errors import InvalidRequest
from packhorse.slurm import units
from packhorse.slurm.rows import OF_EVERY_COMMAND, Row, Treatment

Value = TypeVar("Value")

SLURM_VERSION = "22.05.8"
HEADINGS = {
    Treatment.WORKS: "These work",
    Treatment.ADVISORY: "These are accepted with a note, and have no effect",
    Treatment.REFUSED: "These are refused",
}

_OFF = ("0", "no", "false", "f")


class Failure(InvalidRequest):
    """An error for which Slurm has an exit status of its own, or which it prints without `error:`."""

    def __init__(self, message: str, exit_status: int = 1, *, bare: bool = False) -> None:
        super().__init__(message)
        self.exit_status, self.bare = exit_status, bare


class Option(NamedTuple):
    short: str | None
    name: str
    aliases: list[str]
    marker: str
    """`=` if it needs a value, and `[=` if it may have one."""
    row: Row

    @classmethod
    def of(cls, row: Row) -> "Option":
        names, equals, _ = row.spelling.partition("=")
        short, name, *aliases = names.removesuffix("[").replace(",", "").split("--")
        return cls(short[1:] or None, name, aliases, "[=" if names.endswith("[") else equals, row)


class Arguments:
    def __init__(self, lists: Container[str] = ()) -> None:
        self._lists = lists
        self.values: dict[str, str] = {}
        """What works, by long name in the order given. A repeat replaces the earlier, and a flag's value is empty."""
        self.ignored: list[str] = []
        """The advisory options and variables that were given."""
        self.refused: dict[str, str] = {}
        """What was given and cannot be honoured, with the reason."""
        self.foreign: dict[str, str] = {}
        """The long options that Slurm does not have, which a plugin may."""
        self.operands: list[str] = []

    def set(self, name: str, value: str) -> None:
        earlier = self.values.pop(name, None)
        if name == "mail-type" and earlier is not None:  # Its repeats add up, wherever they are given.
            value = ",".join(each for each in (earlier, value) if "NONE" not in each.upper().split(","))
        if name in self._lists and earlier:
            value = f"{earlier},{value}"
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
        merged.ignored, merged.refused = weaker.ignored + self.ignored, weaker.refused | self.refused
        return merged


class Command(Struct, dict=True):
    """One that `submits` stops reading options at its first operand, and takes those of plugins."""

    name: str
    operands: str
    about: str
    table: Sequence[Row]
    subcommands: Sequence[Row] = ()
    submits: bool = False
    prefix: str = ""
    """Of its variables, if that is not its name."""
    lists: Sequence[str] = ()
    """The options whose repeats on a command line add up."""

    @property
    def usage(self) -> str:
        return f"{self.name} [OPTION...] {self.operands}".strip()

    @cached_property
    def rows(self) -> list[Row]:
        own = [row for row in self.table if not row.only or self.name in row.only.split()]
        letters = {row.spelling[:3] for row in own if row.spelling[2] == ","}
        common = (
            row._replace(spelling=row.spelling[3:]) if row.spelling[:3] in letters else row for row in OF_EVERY_COMMAND
        )
        return [*own, *common]

    @cached_property
    def options(self) -> dict[str, Option]:
        """By long name and by alias."""
        every = (Option.of(row) for row in self.rows if row.is_option)
        return {name: option for option in every for name in (option.name, *option.aliases)}

    @cached_property
    def letters(self) -> dict[str, Option]:
        return {option.short: option for option in self.options.values() if option.short}

    def variables_of(self, row: Row) -> list[str]:
        listed = (each.rpartition(":") for each in (row.variables if row.is_option else row.spelling).split())
        prefix = self.prefix or self.name.upper()
        return list(dict.fromkeys(name.replace("*", prefix) for reader, _, name in listed if reader in ("", self.name)))

    def read(self, words: Sequence[str]) -> Arguments:
        """The arguments of a command line over those of the variables, if none is refused."""
        return self.checked(self.typed(words).over(self.from_variables()))

    def typed(self, words: Sequence[str]) -> Arguments:
        """Parse a command line. If it asks for help or the version, print that and exit."""
        arguments = self.parse(words)
        # Only srun's parts have a command each. For the others, a later colon is an argument of the one command.
        if self.submits and ":" in (arguments.operands if self.name == "srun" else arguments.operands[:1]):
            why = "A job has one shape. `srun --multi-prog` runs several programs as one step."
            arguments.refused["A `:` between the parts of a heterogeneous job"] = why
            self.checked(arguments)  # At once, or sbatch would look for a script of that name.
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

    def checked(self, arguments: Arguments) -> Arguments:
        """Raise one failure that names everything that is refused."""
        if not (refused := arguments.refused):
            return arguments
        if len(refused) == 1:
            [(what, why)] = refused.items()
            message = f"{what} is not supported by Packhorse. {why}"
        else:
            message = "These are not supported by Packhorse:" + "".join(
                f"\n  {what}: {why}" for what, why in refused.items()
            )
        raise Failure(message, 255 if self.submits else 1)

    def parse(self, words: Sequence[str]) -> Arguments:
        arguments, rest = Arguments(self.lists), iter(words)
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

    def from_variables(self, names: Container[str] | None = None) -> Arguments:
        """The options that the input variables give, or that those of these names do."""
        arguments = Arguments()
        for row in self.rows:
            for variable in self.variables_of(row):
                if variable in os.environ and (names is None or variable in names):
                    _read_variable(variable, row, arguments)
        return arguments

    def help(self) -> str:
        from textwrap import fill

        lines = [f"Usage: {self.usage}", "", self.about]
        for treatment, heading in HEADINGS.items():
            if rows := self.treated(treatment):
                lines += ["", f"{heading}:"]
            for row in rows:
                shown = f"    {row.spelling}" if row.spelling.startswith("--") else row.spelling
                variables = ", ".join(self.variables_of(row)) if row.is_option else ""
                line = f"  {shown.replace(',--', ', --'):<35} {row.about} {variables and f'[{variables}]'}"
                lines.append(fill(line, 120, subsequent_indent=" " * 38, break_on_hyphens=False))
        return "\n".join(lines)

    def treated(self, treatment: Treatment) -> list[Row]:
        """In the order of a manual: subcommands, options by name, and then variables."""
        options = sorted((row for row in self.rows if row.is_option), key=lambda row: Option.of(row).name.lower())
        variables = (row for row in self.rows if not row.is_option)
        every = (*self.subcommands, *options, *variables)
        return [row for row in every if row.treatment is treatment]

    def misuse(self, problem: str) -> Failure:
        message = f'{self.name}: {problem}\nTry "{self.name} --help" for more information'
        return Failure(message, 255 if self.submits else 1, bare=True)

    def _read_long(self, word: str, rest: Iterator[str], arguments: Arguments) -> None:
        typed, equals, value = word[2:].partition("=")
        names = [typed] if typed in self.options else sorted(name for name in self.options if name.startswith(typed))
        if not names and self.submits:
            arguments.foreign[typed] = value
            return
        if not names:
            raise self.misuse(f"unrecognized option '{word}'")
        if len({self.options[name].name for name in names}) > 1:
            raise self.misuse(f"option '--{typed}' is ambiguous; possibilities: '--" + "' '--".join(names) + "'")
        option = self.options[names[0]]
        if equals and not option.marker:
            raise self.misuse(f"option '--{option.name}' doesn't allow an argument")
        if not equals and option.marker == "=":
            value = self._next(rest, f"option '--{option.name}' requires an argument")
        _take(option, value, f"--{option.name}", arguments)

    def _read_cluster(self, letters: str, rest: Iterator[str], arguments: Arguments) -> None:
        for position, letter in enumerate(letters, 1):
            if (option := self.letters.get(letter)) is None:
                raise self.misuse(f"invalid option -- '{letter}'")
            value = letters[position:] if option.marker else ""
            if not value and option.marker == "=":
                value = self._next(rest, f"option requires an argument -- '{letter}'")
            _take(option, value, f"-{letter} (--{option.name})", arguments)
            if option.marker:
                return

    def _next(self, rest: Iterator[str], problem: str) -> str:
        if (word := next(rest, None)) is None:
            raise self.misuse(problem)
        return word


def _read_variable(variable: str, row: Row, arguments: Arguments) -> None:
    value = os.environ[variable]
    is_on = value.lower() not in _OFF
    if row.treatment is Treatment.ADVISORY:
        if value and is_on:
            arguments.ignored.append(variable)
    elif row.is_option:
        option = Option.of(row)
        if row.treatment is Treatment.REFUSED:
            if value and is_on:
                arguments.refused[f"{variable} (--{option.name})"] = row.about
        elif value if option.marker == "=" else is_on:
            arguments.set(option.name, value if option.marker else "")


def _take(option: Option, value: str, typed: str, arguments: Arguments) -> None:
    match option.row.treatment:
        case Treatment.WORKS:
            arguments.set(option.name, value)
        case Treatment.ADVISORY:
            arguments.ignored.append(f"--{option.name}")
        case Treatment.REFUSED:
            arguments.refused[typed] = option.row.about


def value_of(arguments: Arguments, name: str | None, parse: Callable[[str], Value]) -> Value | None:
    """The parsed value of an option, if it was given."""
    if name is None or (text := arguments.values.get(name)) is None:
        return None
    try:
        return parse(text)
    except ValueError as error:
        if parse is units.parse_count:
            raise Failure(f'Invalid numeric value "{text}" for --{name}.') from None
        raise Failure(f"Invalid --{name} specification{f': {error}' if str(error) else ''}", 255) from None


def unsupported(what: str, advice: str = "") -> Failure:
    """The refusal of a value, a field or a subcommand that real Slurm takes."""
    return Failure(f"{what} is not supported by Packhorse. {advice}".rstrip())

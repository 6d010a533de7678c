"""Reads the hook settings of a slurm.conf."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from packhorse.model.errors import InvalidRequest
from packhorse.model.spec import grammar
from packhorse.model.spec.properties import parse_value, properties
from packhorse.model.spec.settings import Settings, hook_fields
from packhorse.slurm import files

_SAME_NAMES = (
    *hook_fields(),
    *("HealthCheckInterval", "PrologFlags", "PrologEpilogTimeout", "BatchStartTimeout", "SlurmdUser"),
)
_PARAMETERS = {name.lower(): name for name in _SAME_NAMES} | {"slurmuser": "SlurmctldUser"}
_FLAGS = {"alloc": ["Alloc"], "nohold": ["Alloc", "NoHold"], "contain": ["Alloc"], "x11": ["Alloc"]}
_PAIR = re.compile(r'\s*(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')
_ESCAPE_OR_COMMENT = re.compile(r"\\(.)|#.*")


class Line(NamedTuple):
    place: str
    text: str


class Import:
    """`values` are for `cluscfg setparams`, and `ignored` is everything else."""

    def __init__(self, path: Path) -> None:
        self.values: dict[str, str] = {}
        self.ignored: list[Line] = []
        self._cluster_name = ""
        for line in self._lines(path, ()):
            self._take(line)
        if "HealthCheckProgram" in self.values:
            self.values.setdefault("HealthCheckInterval", "0")  # Slurm's default, which is not ours.

    def _lines(self, path: Path, including: tuple[Path, ...]) -> Iterator[Line]:
        text = files.read(str(path))
        if "\0" in text:
            raise InvalidRequest(f"{path} is not text.")
        for number, line in _joined_lines(text):
            place = f"{path}:{number}"
            if not (found := re.fullmatch(r'(?i)include\s+"?(.+?)"?', line)):
                yield Line(place, line)
                continue
            chain = (*including, path.resolve())
            for included in self._included(found[1], chain[0].parent, place):
                if included.resolve() in chain:
                    raise InvalidRequest(f"{place}: {included} includes itself.")
                yield from self._lines(included, chain)

    def _included(self, name: str, folder: Path, place: str) -> list[Path]:
        name = name.replace("%c", self._cluster_name)
        paths = [folder / each for each in sorted(glob.glob(name, root_dir=folder))]
        if not paths and "*" not in name:
            raise InvalidRequest(f"{place}: the included file {folder / name} does not exist.")
        return paths

    def _take(self, line: Line) -> None:
        """A line may hold several settings."""
        position, left_over = 0, []
        while pair := _PAIR.match(line.text, position):
            key, value, position = pair[1].lower(), pair[2] or pair[3] or "", pair.end()
            if key == "clustername":
                self._cluster_name = value.lower()
            if key in _PARAMETERS:
                self._set(_PARAMETERS[key], value, line.place)
            else:
                left_over.append(pair[0].strip())
            if key in _PARAMETERS and line.text[position:] and not _PAIR.match(line.text, position):
                raise InvalidRequest(
                    f"{line.place}: {line.text[position:].strip()!r} after {pair[1]} is not Key=value."
                )
        if rest := " ".join([*left_over, line.text[position:].strip()]).strip():
            self.ignored.append(Line(line.place, rest))

    def _set(self, name: str, value: str, place: str) -> None:
        if name == "PrologFlags":
            flags = grammar.NAMES.parse(value)
            if lost := [flag for flag in flags if flag.lower() not in ("alloc", "nohold")]:
                self.ignored.append(Line(place, f"PrologFlags={','.join(lost)}"))
            value = ",".join(dict.fromkeys(each for flag in flags for each in _FLAGS.get(flag.lower(), ())))
        form = next(known.grammar for known in properties(Settings).values() if known.name == name)
        parse_value(f"{place}: {name}", form, value)
        if form in (grammar.SCRIPTS, grammar.NODE_SCRIPTS) and self.values.get(name) and value:
            value = f"{self.values[name]},{value}"
        self.values[name] = value


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that say something, with the number of each one's start."""
    start, joined = 1, ""
    for number, raw in enumerate([*text.split("\n"), ""], 1):
        line = _ESCAPE_OR_COMMENT.sub(lambda found: found[0] if found[1] else "", raw).rstrip()
        continues = (len(line) - len(line.rstrip("\\"))) % 2
        joined += line[:-1] if continues else line
        if not continues:
            if joined.strip():
                yield start, re.sub(r"\\(.)", r"\1", joined).strip()
            start, joined = number + 1, ""

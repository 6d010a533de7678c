"""Translates the words of #PBS and #BSUB lines into sbatch's options. What Slurm passes over in silence is noted."""

import getopt
import re
from collections.abc import Iterator

from packhorse.slurm.options import Arguments, Failure, unsupported
from packhorse.slurm.tables.sbatch import COMMAND

_BSUB = {"c": "chdir", "e": "error", "J": "job-name", "o": "output", "q": "partition", "W": "time"}
_PBS = {
    "a": "begin",
    "A": "account",
    "d": "chdir",
    "e": "error",
    "J": "array",
    "M": "mail-user",
    "N": "job-name",
    "o": "output",
    "p": "nice",
    "q": "partition",
    "t": "array",
    "w": "chdir",
}
_PBS_MAIL = {"a": "FAIL", "b": "BEGIN", "e": "END", "n": "NONE"}
_PBS_RESOURCES = {
    "cput": "time",
    "file": "tmp",
    "gpus": "gpus-per-node",
    "mem": "mem",
    "mpiprocs": "ntasks-per-node",
    "naccelerators": "gpus-per-node",
    "ncpus": "mincpus",
    "ngpus": "gpus-per-node",
    "nice": "nice",
    "pcput": "time",
    "ppn": "ntasks-per-node",
    "procs": "ntasks",
    "proc": "constraint",
    "select": "nodes",
    "walltime": "time",
}


def _from_bsub(words: list[str]) -> Arguments:
    options = []
    for letter, value in _read("#BSUB", ["-c" if word == "-cwd" else word for word in words], "c:e:J:m:M:n:o:q:W:x"):
        match letter:
            case "m":
                options.append(f"--nodelist={','.join(value.split())}")
            case "M":
                options.append(f"--mem-per-cpu={value}K" if value.isdecimal() else f"--mem-per-cpu={value}")
            case "n":
                options.append(f"--ntasks={value.rpartition(',')[2]}")
            case "W" if value.count(":") == 1:  # Hours and minutes, where Slurm would see minutes and seconds.
                options.append(f"--time={value}:00")
            case "x":
                options.append("--exclusive")
            case _:
                options.append(f"--{_BSUB[letter]}={value}")
    return COMMAND.parse(options)


def _from_pbs(words: list[str]) -> Arguments:
    given = _read("#PBS", words, "a:A:c:C:d:e:hIj:J:k:l:m:M:N:o:p:q:r:S:t:u:v:VW:w:z")
    options, ignored, exports, umask = [], list[str](), [], None
    for letter, value in given:
        match letter:
            case "h":
                options.append("--hold")
            case "j" if value in ("oe", "eo") and all(other != "e" for other, _ in given):
                pass  # The streams are joined anyway.
            case "l":
                options += _resources(value, ignored)
            case "m":
                options.append(f"--mail-type={','.join(_PBS_MAIL.get(each, each) for each in value.lower())}")
            case "r":
                options.append("--no-requeue" if value.lower() == "n" else "--requeue")
            case "v":
                exports.append(value)
            case "V":
                exports.append("ALL")
            case "W" if value.lower().startswith("depend="):
                options.append(f"--dependency={value.partition('=')[2]}")
            case "W" if value.lower().startswith("umask="):
                umask = value.partition("=")[2]
            case _ if letter in _PBS:
                options.append(f"--{_PBS[letter]}={value}")
            case _:
                ignored.append(f"#PBS -{letter}")
    arguments = COMMAND.parse([*options, f"--export={','.join(exports)}"] if exports else options)
    arguments.ignored += ignored
    if umask is not None:
        arguments.set("umask", umask)
    return arguments


def _resources(text: str, ignored: list[str]) -> Iterator[str]:
    """The options for one `-l`, such as `select=2:ncpus=8,walltime=1:00:00`."""
    asked: dict[str, str] = {}
    for item in text.split(","):
        parts = item.split(":") if item.lower().startswith(("select=", "nodes=", "ncpus=")) else [item]
        if len(parts) > 1 and "+" in item.partition(":")[2]:
            raise unsupported(f"#PBS -l {item}", "A job has one shape.")
        asked |= {name.lower(): value for name, _, value in (part.partition("=") for part in parts) if name}
    yield from _shape(asked)
    for name, value in asked.items():
        if name in _PBS_RESOURCES:
            yield f"--{_PBS_RESOURCES[name]}={value}"
        elif (name, value.lower()) == ("accelerator", "true"):
            if "naccelerators" not in asked:
                yield "--gpus-per-node=1"
        else:
            ignored.append(f"#PBS -l {name}")


def _shape(asked: dict[str, str]) -> Iterator[str]:
    """The options that no one resource maps to. `nodes` is taken out of `asked`."""
    if (nodes := asked.pop("nodes", None)) is not None:
        yield f"--nodes={nodes}" if nodes.isdecimal() else f"--nodelist={nodes.replace('+', ',')}"
    cores, ranks = asked.get("ncpus", ""), asked.get("mpiprocs", "")
    if re.fullmatch("[0-9]{1,9} [0-9]{1,9}", f"{cores} {ranks}") and 0 < int(ranks) < int(cores):
        yield f"--cpus-per-task={int(cores) // int(ranks)}"


def _read(mark: str, words: list[str], letters: str) -> list[tuple[str, str]]:
    try:
        options, rest = getopt.getopt(words, letters)
    except getopt.GetoptError as error:
        problem = error.msg
    else:
        if not rest:
            return [(option[1], value) for option, value in options]
        problem = f"{rest[0]} is no option"
    raise Failure(f"Invalid {mark} directive: {problem}. --ignore-pbs skips these lines.", 255)


TRANSLATORS = {"#BSUB": _from_bsub, "#PBS": _from_pbs}
"""Only the first kind that a script has is read."""

"""The options that a batch script gives in its comments."""

import re
import shlex

from packhorse.slurm.options import Arguments, Failure
from packhorse.slurm.tables.sbatch import COMMAND

_OWN = re.compile("#SBATCH|#SLURM(?=\\s+-)")
_KEYWORD = re.compile(r"#\s*@\s*(\w+)\s*=\s*(.*?)\s*(?:\s#.*)?")
_KEYWORD_OPTIONS = {
    "account_no": "account",
    "class": "qos",
    "cpus_per_task": "cpus-per-task",
    "error": "error",
    "features": "constraint",
    "gpus_per_node": "gpus-per-node",
    "initialdir": "chdir",
    "input": "input",
    "job_name": "job-name",
    "node": "nodes",
    "notify_user": "mail-user",
    "output": "output",
    "partition": "partition",
    "tasks_per_node": "ntasks-per-node",
    "total_tasks": "ntasks",
    "wall_clock_limit": "time",
    "x11": "x11",
}
"""The `#@ keyword = value` lines that sites which came from LoadLeveler have their own wrappers translate."""
_MOST_COMMANDS_BEFORE_FOREIGN = 100


def directives(script: str, *, foreign: bool = True) -> Arguments:
    """As in Slurm, `foreign` ones of PBS or LSF beat #SBATCH lines, and may also follow the first commands."""
    lines = script.split("\n")
    commands = [number for number, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")]
    preamble = lines[: commands[0]] if commands else lines
    found = _of_slurm(preamble).over(_of_keywords(preamble))
    if foreign and "ignore-pbs" not in found.values and re.search("(?m)^#(PBS|BSUB)", script):
        from packhorse.slurm.commands import sbatch_foreign

        end = commands[_MOST_COMMANDS_BEFORE_FOREIGN] if len(commands) > _MOST_COMMANDS_BEFORE_FOREIGN else None
        for mark, translate in sbatch_foreign.TRANSLATORS.items():
            marked = [(number, line) for number, line in enumerate(lines[:end], 1) if re.match(rf"{mark}\s", line)]
            if words := [word for number, line in marked for word in _words(number, line, len(mark))]:
                return translate(words).over(found)
    return found


def _of_slurm(preamble: list[str]) -> Arguments:
    found = Arguments()
    for number, line in enumerate(preamble, 1):
        if not (mark := _OWN.match(line)):
            continue
        arguments = COMMAND.parse(_words(number, line, mark.end()))
        if "".join(arguments.operands).lower() in ("hetjob", "packjob"):
            arguments.refused[f"#SBATCH {arguments.operands.pop()}"] = "A job has one shape. Submit a job for each."
        if arguments.operands or "wrap" in arguments.values:
            # A plugin's option is not known to take a value, so it cannot take the next word.
            extra = arguments.operands[0] if arguments.operands else "--wrap"
            hint = "".join(f" (after the unknown option --{name})" for name in arguments.foreign)
            raise Failure(f"line {number}: Invalid directive found in batch script: {extra}{hint}", 255)
        found = arguments.over(found)
    return found


def _of_keywords(preamble: list[str]) -> Arguments:
    found = Arguments()
    for keyword, value in (each.groups() for each in map(_KEYWORD.fullmatch, preamble) if each):
        if option := _KEYWORD_OPTIONS.get(keyword.lower()):
            found.set(option, re.sub(r"\$\((jobid|cluster)\)", "%j", value))
        else:
            found.ignored.append(f"#@ {keyword}")
    return found


def _words(number: int, line: str, start: int) -> list[str]:
    # A line that was pasted from a web page may have no-break spaces between its words.
    lexer = shlex.shlex(line[start:], posix=True)
    lexer.whitespace_split, lexer.whitespace = True, f"{lexer.whitespace}\N{NO-BREAK SPACE}"
    try:
        return list(lexer)
    except ValueError:
        raise Failure(f"line {number}: Unmatched quote or backslash in `{line.strip()}`", 255) from None

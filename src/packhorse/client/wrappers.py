"""The scripts that give our commands their bare names, as `srun` for `packhorse srun`."""

import os
import shlex
import sys
from contextlib import suppress

from packhorse.model.commands import SLURM_TOOLS

MARK = "Written by Packhorse."
_LONGEST_INTERPRETER_LINE = 127


def program(module: str, first_argument: str = "") -> str:
    """Python code that runs a module's `main` with our packages, even in isolated mode."""
    own = sys.path if sys.flags.safe_path else sys.path[1:]  # The first is the folder of whatever started us.
    installed_in = os.path.normpath(os.path.join(__file__, "../../.."))
    paths = list(dict.fromkeys([*filter(None, own), installed_in]))
    insertion = f"sys.argv.insert(1, {first_argument!r}); " if first_argument else ""
    return f"import sys; sys.path[:] = {paths!a}; {insertion}from {module} import main; main()"


def script(name: str) -> bytes:
    """A script that ignores the caller's Python settings, and leaves the caller's environment as it is."""
    code = program("packhorse.cli", "" if name == "packhorse" else name)
    line = os.fsencode(f"#!{sys.executable} -I")
    if len(line) <= _LONGEST_INTERPRETER_LINE and len(line.split()) == 2:
        return line + f"\n# {MARK}\n{code}\n".encode()
    # No #! line can name this Python. Unlike sh, bash passes on exported functions and names that it cannot read.
    command = shlex.join([sys.executable, "-I", "-c", code])
    return os.fsencode(f'#!/bin/bash -p\n# {MARK}\nexec {command} "$@"\n')


def path_with(tools: str, path: str) -> str:
    """A PATH on which Slurm's commands are those of the folder `tools`. One that finds their like stays as it is."""
    folders = path.split(":")
    found = next((file for folder in folders if os.path.isfile(file := os.path.join(folder, "srun"))), "")
    with suppress(OSError), open(f"{tools}/srun", "rb") as ours, open(found, "rb") as theirs:
        # Shims that an earlier release wrote may lack a command, which would then be a real Slurm's.
        is_whole = all(os.path.exists(os.path.join(os.path.dirname(found), name)) for name in SLURM_TOOLS)
        if is_whole and (content := ours.read()) == theirs.read(len(content) + 1):
            return path
    return ":".join([tools, *(folder for folder in folders if folder != tools)])

"""Runs one of HPC Pack's or Slurm's commands. Scripts call them in loops, so it imports only that one."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from packhorse.model.commands import SLURM_TOOLS

if TYPE_CHECKING:
    from packhorse.hpcpack.syntax import Subcommand


def run_tool(name: str, words: list[str]) -> None:
    if name not in SLURM_TOOLS:
        from packhorse.hpcpack import tool

        tool.run(name, subcommands_of(name), words)
    elif sys.platform == "win32":
        sys.exit(f"Error: {name} and Slurm's other commands need Linux. `job` and `packhorse run` work here.")
    else:
        from packhorse.slurm.tool import run

        status = run(name, words)
        print(end="", flush=True)  # Here, where a closed pipe is still caught.
        sys.exit(status)


def subcommands_of(name: str) -> dict[str, "Subcommand"]:
    """The subcommands of one of HPC Pack's commands, by their names."""
    module = "packhorse.diagnostics.command" if name == "test" else f"packhorse.hpcpack.{name}"
    return dict(import_module(module).SUBCOMMANDS)

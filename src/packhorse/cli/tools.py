"""Runs one of HPC Pack's or Slurm's commands, and imports only that one."""

import sys

from packhorse.model.commands import SLURM_TOOLS


def run_tool(name: str, words: list[str]) -> None:
    if name in SLURM_TOOLS:
        if sys.platform == "win32":
            sys.exit(f"Error: {name} and Slurm's other commands need Linux. `job` and `packhorse run` work here.")
        from packhorse.slurm.tool import run

        status = run(name, words)
        print(end="", flush=True)  # Here, where a closed pipe is still caught.
        sys.exit(status)

    from importlib import import_module

    from packhorse.hpcpack import tool

    tool.run(name, import_module(hpc_pack_module(name)).SUBCOMMANDS, words)


def hpc_pack_module(tool: str) -> str:
    return "packhorse.diagnostics.command" if tool == "test" else f"packhorse.hpcpack.{tool}"

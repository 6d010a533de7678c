"""The commands' entry points. Scripts call `job` in loops, so each imports only what it uses."""

import sys

from packhorse.cli.tools import run_tool
from packhorse.model.commands import TOOLS
from packhorse.system.entry import guarded


def main() -> None:
    if sys.argv[1:2] and sys.argv[1].lower() in TOOLS:
        guarded(lambda: run_tool(sys.argv[1].lower(), sys.argv[2:]))
    elif sys.argv[1:] == ["powershell-bridge"]:
        from packhorse.hpcpack.powershell import bridge

        guarded(bridge.main)
    else:
        guarded(_run_own_command)


def _run_own_command() -> None:
    from packhorse.cli.commands import packhorse

    packhorse(prog_name="packhorse", windows_expand_args=False)


def job() -> None:
    guarded(lambda: run_tool("job", sys.argv[1:]))


def cluscfg() -> None:
    guarded(lambda: run_tool("cluscfg", sys.argv[1:]))


def clusrun() -> None:
    guarded(lambda: run_tool("clusrun", sys.argv[1:]))

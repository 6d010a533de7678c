"""The commands' entry points. Scripts call `job` in loops, so each imports only what it uses."""

import atexit
import gc
import os
import sys
from collections.abc import Callable

from packhorse.client.wrappers import SLURM_TOOLS as SLURM_TOOLS

HPC_PACK_TOOLS = {
    "job": "Create, submit and manage jobs.",
    "task": "Show and manage tasks.",
    "node": "Show and manage nodes.",
    "cluscfg": "Show and set parameters and variables.",
    "clusrun": "Run a command on many nodes at once.",
    "jobtemplate": "Show and manage job templates.",
    "test": "Run diagnostic tests on the nodes.",
    "hpccred": "Save and forget tokens.",
}
TOOLS = HPC_PACK_TOOLS | SLURM_TOOLS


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


def tune_collector() -> None:
    """Keep the garbage collector from walking the imported modules again and again, as they load and at the exit."""
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)


def guarded(command: Callable[[], None]) -> None:
    """Run a command so that the failures a user can cause end in one line, never in a traceback."""
    tune_collector()
    from packhorse.model.errors import PackhorseError

    # A stream that the shell has closed, as with `2>&-`, is None.
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):  # File names may be any bytes.
            reconfigure(errors="surrogateescape" if stream.encoding == "utf-8" else "replace")
    try:
        command()
        print(end="", flush=True)
    except BrokenPipeError:
        _drop_output()
        sys.exit(141)
    except (PackhorseError, OSError) as error:
        try:
            sys.stdout.flush()
        except OSError:
            _drop_output()
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _drop_output() -> None:
    """Discard what standard output would not take, or the interpreter complains when it flushes."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

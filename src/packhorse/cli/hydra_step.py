"""`packhorse.cli.step` for an `mpiexec` of MPICH whose environment must go with the step, as `node.mpi` explains."""

import os
import shlex
import sys
from pathlib import Path

from packhorse.cli import step
from packhorse.model import text
from packhorse.system.entry import guarded


def main() -> None:
    # The parent's, since this process has had its own changed for the sake of Python.
    environ = Path(f"/proc/{os.getppid()}/environ").read_bytes()
    pairs = (entry.partition("=") for entry in text.from_bytes(environ).split("\0"))
    env = {name: value for name, _, value in pairs if name}
    # A step starts in its task's folder. MPICH would take the ranks to that of `mpiexec`, but leave their PWD untrue.
    enter = f"cd {shlex.quote(os.environ.get('PWD', '.'))} 2>/dev/null;"
    sys.exit(step.run(sys.argv[1], [enter, *sys.argv[2:]], env))


if __name__ == "__main__":
    guarded(main)

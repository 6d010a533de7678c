"""Ends all that a node's managers have left running, without their help."""

import signal
import sys
import time
from pathlib import Path

from packhorse.node.posix.cgroups import confinements
from packhorse.node.posix.cgroups.cgroups import Cgroups
from packhorse.node.posix.process import processes
from packhorse.node.posix.runner_pool import FORK_SERVER

_PATIENCE_SECONDS = 5


def end_everything(folder: Path, sockets: Path) -> list[int]:
    """Returns the pids of the processes that would not die."""
    # Runners are forks of their server, and so share its command line.
    helpers = processes.carrying(b"\0%s\0%s\0" % (FORK_SERVER.encode(), bytes(sockets)), "cmdline")
    deadline = time.monotonic() + _PATIENCE_SECONDS
    tasks = helpers
    while tasks and time.monotonic() < deadline:
        # Stopped, they record no exit code, so the work counts as interrupted and not as failed. And they go last,
        # or their orphans would pass to init.
        for _ in ("the fork servers", "any runner that one of them woke"):
            processes.send(helpers, signal.SIGSTOP)
            time.sleep(0.005)
        below = [pid for helper in helpers for pid in processes.descendants(helper, sparing=helpers)]
        tasks = list(filter(processes.is_alive, below))
        processes.send(below, signal.SIGKILL)
    processes.send(helpers, signal.SIGKILL)
    groups = Cgroups(folder)
    groups.kill_all()
    while any(map(processes.is_alive, helpers)) and time.monotonic() < deadline + _PATIENCE_SECONDS:
        time.sleep(0.005)
    groups.tidy(keep_root=False)
    confinements.tidy(folder)
    return list(filter(processes.is_alive, [*helpers, *tasks]))


def end_personal_node(sockets: Path) -> None:
    """For a node of which only the folder of its runners' sockets is known."""
    end_everything(sockets.parents[2] / "nodes" / sockets.name, sockets)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        end_personal_node(Path(argument))

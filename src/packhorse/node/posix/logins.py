"""Finds the run that a user's login may join on this node. It reads the spools, and needs no node manager."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from packhorse.model.protocol.messages import LOGIN_LINE, Start
from packhorse.node.posix import spool
from packhorse.node.posix.cgroups import cgroups
from packhorse.node.posix.cgroups.confinements import CONFINEMENTS
from packhorse.node.posix.runner_pool import LOGIN_MARK


class Run:
    def __init__(self, folder: Path, spool_path: Path, order: Start) -> None:
        self.order, self._spool = order, spool_path
        self._runner = folder / "runners" / spool_path.name.partition("@")[2]

    @property
    def lasts(self) -> bool:
        """Whether it goes on for as long as its task, which a rank does not."""
        return self.order.step is None or self.order.step.line == LOGIN_LINE

    def is_under_way(self) -> bool:
        with suppress(OSError, IndexError), self._spool.open("rb", buffering=0) as file:
            return not spool.contents(file.fileno()).closed and bool(self._cgroups())
        return False

    def take_in(self, pid: int) -> bool:
        """Put the process under the run's limits, to be killed when that ends. False if it has ended already."""
        # The node manager looks for the mark after the spool has closed, so one of the two sees the other.
        self._runner.with_suffix(LOGIN_MARK).touch()
        with suppress(OSError, IndexError):
            groups = self._cgroups()
            for cgroup in groups:
                cgroups.write(str(cgroup), "cgroup.procs", pid)
            return bool(groups) and self.is_under_way()
        return False

    def _cgroups(self) -> list[Path]:
        """Empty unless the runner has one of version 2, without which nothing would end the login."""
        pid = self._runner.with_suffix(".pid").read_text().split()[0]
        controllers = "", *(each.controller for each in CONFINEMENTS)
        found = [cgroups.own_cgroup(controller, pid) for controller in controllers]
        own = [cgroup for cgroup in found if cgroup and cgroup.name == self._runner.name]
        return own if found[0] in own else []


def runs_of(user: str, folder: Path) -> list[Run]:
    """Those that last come first, and of those the latest job's."""
    runs = [run for run in _runs(folder) if run.order.user == user and run.is_under_way()]
    return sorted(runs, key=lambda run: (not run.lasts, -run.order.job_id))


def _runs(folder: Path) -> Iterator[Run]:
    for path in (folder / "spools").glob("*@*"):
        with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
            if (assignment := spool.assignment(file.fileno())) and isinstance(assignment.order, Start):
                yield Run(folder, path, assignment.order)

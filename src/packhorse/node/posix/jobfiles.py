"""The files that a node writes for its tasks to read: host files, MPI's launch agent, scripts, secrets and commands.

Only the node manager can write to the folder, so no user can put a link where it writes. Each file is named after its
contents, so jobs share it, and it has the same path on every node: MPICH gives all ranks the first node's variables.
"""

import hashlib
import os
import socket
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from packhorse.client import wrappers
from packhorse.model import commands, text
from packhorse.model.protocol.messages import Start, Work
from packhorse.node import mpi
from packhorse.node.posix import readable


class JobFiles:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o711)
        self._folder = str(folder.absolute())
        self._holders: Counter[str] = Counter()
        self._held: dict[str, list[str]] = {}
        """The paths that are needed, by work id."""
        self._alone: dict[tuple[tuple[str, int], ...], mpi.Setup] = {}
        """Runs on one node differ only in their count of cores, so their files are written once and kept."""
        self._tools = ""

    def hold(self, work_id: str, path: str, content: str, mode: int, uid: int = -1) -> str:
        """Writes the file, unless other work holds it."""
        if path not in self._holders:
            readable.write(text.unescape(path), os.fsencode(content), mode, uid)
        self._holders[path] += 1
        self._held.setdefault(work_id, []).append(path)
        return path

    def private(self, order: Work, kind: str, content: str, mode: int, uid: int) -> str:
        """The path of a file that the work holds, and that belongs to its user."""
        return self.hold(order.work_id, self._path(kind, content + order.user), content, mode, uid)

    def keep(self, work_id: str, paths: Iterable[str]) -> None:
        """Hold files that an earlier node manager wrote."""
        found = [path for path in paths if os.path.exists(text.unescape(path))]
        self._holders.update(found)
        self._held.setdefault(work_id, []).extend(found)

    def finish_adoption(self) -> None:
        """Remove what no work has kept."""
        paths = (text.escape(f"{self._folder}/{name}") for name in os.listdir(self._folder))
        _remove(path for path in paths if path not in self._holders)
        # What that work runs must name this installation, since the one that wrote it may have gone.
        with suppress(OSError):
            if self._held:
                self.tools()
            for path in self._holders:
                if os.path.basename(path).startswith("agent-"):
                    _replace(text.unescape(path), os.fsencode(_agent_script()))

    def console_path(self, user: str) -> str:
        """A task may be started before its console is ordered, so the path depends on the user alone."""
        return self._path("console", user)

    def tools(self) -> str:
        """A folder with Slurm's commands."""
        if not self._tools:
            folder = f"{self._folder}/bin"
            os.makedirs(folder, exist_ok=True)
            os.chmod(folder, 0o755)
            for name in commands.SLURM_TOOLS:
                _replace(f"{folder}/{name}", wrappers.script(name))
            self._tools = text.escape(folder)
        return self._tools

    def mpi_setup(self, order: Start) -> mpi.Setup:
        targets = mpi.launch_nodes(order)
        if len(order.nodes) == 1:
            if (key := (order.nodes[0], targets[0])) not in self._alone:
                self._alone[key] = mpi.Setup(self._hosts("", order.nodes), self._hosts("", targets))
            return self._alone[key]
        hosts = self._hosts(order.work_id, order.nodes)
        launch_hosts = hosts if targets == order.nodes else self._hosts(order.work_id, targets)
        script = _agent_script()
        agent = self.hold(order.work_id, self._path("agent", script), script, 0o755)
        return mpi.Setup(hosts, launch_hosts, agent, _interfaces())

    def release(self, work_id: str) -> None:
        for path in self._held.pop(work_id, ()):
            self._holders[path] -= 1
            if not self._holders[path]:
                del self._holders[path]
                _remove([path])

    def _hosts(self, work_id: str, nodes: list[tuple[str, int]]) -> str:
        stem = self._path("hosts", repr(nodes))
        for style in mpi.HOST_FILE_FORMATS:
            self.hold(work_id, f"{stem}.{style}", mpi.host_file(nodes, style), 0o644)
        return stem

    def _path(self, kind: str, key: str) -> str:
        return text.escape(f"{self._folder}/{kind}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:24]}")


def _agent_script() -> str:
    return mpi.agent_script(sys.executable, os.environ.get("PYTHONPATH", ""))


def _replace(path: str, script: bytes) -> None:
    _remove([draft := f"{os.path.dirname(path)}/.draft"])
    readable.write(draft, script, 0o755)
    os.replace(draft, path)


def _remove(paths: Iterable[str]) -> None:
    for path in paths:
        with suppress(OSError):
            os.unlink(text.unescape(path))


def _interfaces() -> dict[str, str]:
    return {
        entry.address: name.partition(":")[0]  # An alias such as eth0:1 is no device.
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }

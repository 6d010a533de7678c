"""The files that a node writes for its tasks to read: host files, MPI's launch agent, scripts, secrets and commands.

Only the node manager can write to the folder, so no user can put a link where it writes. Each file is named after its
contents, so leases share it, and it has the same path on every node: MPICH gives all ranks the first node's variables.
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
from packhorse.model import text
from packhorse.model.messages import Start, Work
from packhorse.node import mpi
from packhorse.node.environment import Host
from packhorse.node.posix import console, readable


class JobFiles:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o711)
        self._folder = str(folder.absolute())
        self._holders: Counter[str] = Counter()
        self._held: dict[str, list[str]] = {}
        """The paths that each lease needs."""
        self._alone: dict[tuple[tuple[str, int], ...], mpi.Setup] = {}
        """Runs on one node differ only in their count of cores, so their files are written once and kept."""
        self._tools = ""

    def adopt(self, running: dict[str, Host]) -> None:
        """Keep what was given to the leases that still run, and remove the rest."""
        paths = [f"{self._folder}/{name}" for name in os.listdir(self._folder)]
        for lease, host in running.items():
            setup = host.mpi_setup
            given = setup.hosts, setup.launch_hosts, setup.agent, host.token_file, host.script, host.console
            stems = tuple(filter(None, given))
            self._held[lease] = [path for path in paths if text.escape(path).startswith(stems)]
            self._holders.update(self._held[lease])
        _remove(path for path in paths if path not in self._holders)
        # What those leases run must name this installation, since the one that wrote it may have gone.
        with suppress(OSError):
            if running:
                self.tools()
            for agent in {host.mpi_setup.agent for host in running.values()} - {""}:
                _replace(text.unescape(agent), os.fsencode(_agent_script()))

    def token(self, order: Work, uid: int) -> str:
        """The path of a file with the order's token, which only its user can read."""
        if not order.token:
            return ""
        return self._hold(order.lease, f"token-{_digest(order.token + order.user)}", order.token, 0o600, uid)

    def script(self, order: Start, uid: int) -> str:
        content = text.unescape(order.task.script)
        return content and self._hold(order.lease, f"script-{_digest(content + order.user)}", content, 0o500, uid)

    def console(self, order: Work, uid: int) -> str:
        """Makes the files of a console that the lease will run."""
        name = _console_name(order.user)
        self._hold(order.lease, name + console.AUTHORITY, os.fsdecode(console.new_authority()), 0o600, uid)
        path = self._hold(order.lease, name, "", 0o600)
        os.chown(text.unescape(path), uid, -1)  # The server writes its display's number there.
        return path

    def console_path(self, user: str) -> str:
        """A task may be started before its console is ordered, so the path depends on the user alone."""
        return text.escape(f"{self._folder}/{_console_name(user)}")

    def tools(self) -> str:
        """A folder with Slurm's commands."""
        if not self._tools:
            folder = f"{self._folder}/bin"
            os.makedirs(folder, exist_ok=True)
            os.chmod(folder, 0o755)
            for name in wrappers.SLURM_COMMANDS:
                _replace(f"{folder}/{name}", wrappers.script(name))
            self._tools = text.escape(folder)
        return self._tools

    def mpi_setup(self, order: Start) -> mpi.Setup:
        targets = mpi.launch_nodes(order)
        if len(order.nodes) == 1:
            if (key := (order.nodes[0], targets[0])) not in self._alone:
                self._alone[key] = mpi.Setup(self._hosts("", order.nodes), self._hosts("", targets))
            return self._alone[key]
        hosts = self._hosts(order.lease, order.nodes)
        launch_hosts = hosts if targets == order.nodes else self._hosts(order.lease, targets)
        script = _agent_script()
        agent = self._hold(order.lease, f"agent-{_digest(script)}", script, 0o755)
        return mpi.Setup(hosts, launch_hosts, agent, _interfaces())

    def release(self, lease: str) -> None:
        for path in self._held.pop(lease, ()):
            self._holders[path] -= 1
            if not self._holders[path]:
                del self._holders[path]
                _remove([path])

    def _hosts(self, lease: str, nodes: list[tuple[str, int]]) -> str:
        stem = f"hosts-{_digest(repr(nodes))}"
        for style in mpi.HOST_FILE_FORMATS:
            path = self._hold(lease, f"{stem}.{style}", mpi.host_file(nodes, style), 0o644)
        return path.rpartition(".")[0]

    def _hold(self, lease: str, name: str, content: str, mode: int, uid: int = -1) -> str:
        path = f"{self._folder}/{name}"
        if path not in self._holders:
            readable.write(path, os.fsencode(content), mode, uid)
        self._holders[path] += 1
        self._held.setdefault(lease, []).append(path)
        return text.escape(path)


def _agent_script() -> str:
    return mpi.agent_script(sys.executable, os.environ.get("PYTHONPATH", ""))


def _replace(path: str, script: bytes) -> None:
    _remove([draft := f"{os.path.dirname(path)}/.draft"])
    readable.write(draft, script, 0o755)
    os.replace(draft, path)


def _remove(paths: Iterable[str]) -> None:
    for path in paths:
        with suppress(OSError):
            os.unlink(path)


def _console_name(user: str) -> str:
    return f"console-{_digest(user)}"


def _digest(content: str) -> str:
    return hashlib.sha256(os.fsencode(content)).hexdigest()[:24]


def _interfaces() -> dict[str, str]:
    return {
        entry.address: name.partition(":")[0]  # An alias such as eth0:1 is no device.
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }

"""Where a personal cluster keeps things. Every command imports this, so it keeps to `os.path`."""

import os
import sys

from packhorse.client import machines
from packhorse.system.host_names import host_name


def system_folder() -> str:
    """Where a system-wide head or node keeps things."""
    on_windows = os.path.join(os.environ.get("PROGRAMDATA", r"C:\ProgramData"), "Packhorse")
    usual = on_windows if sys.platform == "win32" else "/var/lib/packhorse"
    return os.path.abspath(os.environ.get("PACKHORSE_SYSTEM_DIR") or usual)


def open_socket_path(folder: str) -> tuple[str, int]:
    """A path to the head's socket that is short enough to use, for as long as the descriptor stays open."""
    if sys.platform == "win32":
        raise NotImplementedError("no head runs on Windows")
    descriptor = os.open(folder, os.O_PATH)
    return f"/proc/self/fd/{descriptor}/head.sock", descriptor


class Home:
    def __init__(self, root: str | None = None) -> None:
        self.root = _root(root)
        self.name = host_name() if sys.platform == "win32" else machines.own_folder(self.root)
        """The cluster's name, which is the one that its machine had when it was made."""
        self.state = os.path.join(self.root, self.name)
        self.run = os.path.join(self.state, "run")
        """Sockets and locks. On a network file system it is a link to a local folder."""
        self.starting = os.path.join(self.state, "starting")
        """Exists while the head may answer before all of its nodes have joined."""
        self.stopped = os.path.join(self.state, "stopped")
        """Exists after `packhorse down`, so that only a new command starts the cluster again."""
        self.certificate = os.path.join(self.state, "authority.crt")

    def runs_this_process(self) -> bool:
        return "PACKHORSE_ATTEMPT" in os.environ and os.environ.get("CCP_DATA") == self.state

    def log(self, daemon: str) -> str:
        return os.path.join(self.state, f"{daemon}.log")

    def node(self, name: str) -> str:
        return os.path.join(self.state, "nodes", name)

    def runner_sockets(self, name: str) -> str:
        return os.path.join(self.run, "runners", name)


def logins_file() -> str:
    return os.path.join(_root(), "logins.json")


def _root(given: str | None = None) -> str:
    if not (root := given or os.environ.get("PACKHORSE_HOME")):
        import platformdirs

        root = platformdirs.user_state_dir("packhorse", appauthor=False)
    return os.path.abspath(os.path.expanduser(root))

"""Where a personal cluster keeps things. Every command imports this, so it keeps to `os.path`."""

import os


def host_name() -> str:
    return os.uname().nodename.partition(".")[0].lower() or "localhost"


def system_folder() -> str:
    """Where a system-wide head or node keeps things."""
    return os.path.abspath(os.environ.get("PACKHORSE_SYSTEM_DIR") or "/var/lib/packhorse")


def open_socket_path(folder: str) -> tuple[str, int]:
    """A path to the head's socket that is short enough to use, for as long as the descriptor stays open."""
    descriptor = os.open(folder, os.O_PATH)
    return f"/proc/self/fd/{descriptor}/head.sock", descriptor


class Home:
    def __init__(self, root: str | None = None) -> None:
        self.root = os.path.abspath(os.path.expanduser(root or os.environ.get("PACKHORSE_HOME") or _default_root()))
        # Home folders are often shared between machines, and each machine has a cluster of its own.
        self.state = os.path.join(self.root, host_name())
        self.run = os.path.join(self.state, "run")
        """Sockets and locks. On a network file system it is a link to a local folder."""
        self.starting = os.path.join(self.state, "starting")
        """Exists while the head may answer before all of its nodes have joined."""
        self.stopped = os.path.join(self.state, "stopped")
        """Exists after `packhorse down`, so that only a new command starts the cluster again."""
        self.certificate = os.path.join(self.state, "authority.crt")
        self.logins = os.path.join(self.root, "logins.json")

    def runs_this_process(self) -> bool:
        return "PACKHORSE_ATTEMPT" in os.environ and os.environ.get("CCP_DATA") == self.state

    def log(self, daemon: str) -> str:
        return os.path.join(self.state, f"{daemon}.log")

    def node(self, name: str) -> str:
        return os.path.join(self.state, "nodes", name)

    def runner_sockets(self, name: str) -> str:
        return os.path.join(self.run, "runners", name)


def _default_root() -> str:
    import platformdirs

    return platformdirs.user_state_dir("packhorse")

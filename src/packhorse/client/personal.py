"""Starts the daemons of a personal cluster, and knows which of them run.

Each daemon holds a lock for as long as it lives. Whoever starts it takes that lock first and hands it over, so there is
no moment at which two could be started.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from packhorse.client.calls import Client
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home, host_name
from packhorse.model.errors import PackhorseError, Unavailable
from packhorse.model.gpus import AUTOMATIC

if sys.platform != "win32":  # The commands that use this module are listed there too, and then refused.
    import fcntl

HEAD = "head"
FAILURE_PREFIX = "cannot start: "
"""Begins the line of its log in which a daemon explains why it gave up."""

_START_SECONDS = 120
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "afs", "9p", "fuse.", "panfs")
_INHERITED = (
    *("PATH", "HOME", "LANG", "LC_ALL", "TZ", "PACKHORSE_LOG_FORMAT"),
    *("PYTHONPATH", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES"),
)


class Layout(Struct, frozen=True):
    """What `packhorse up` was last asked for."""

    nodes: int | None = None
    cores: int | None = None
    listen: tuple[str, int] | None = None
    gpus: str = AUTOMATIC

    @property
    def node_names(self) -> list[str]:
        return [f"node{number}" for number in range(1, self.nodes + 1)] if self.nodes is not None else [host_name()]

    @property
    def daemons(self) -> list[str]:
        return [HEAD, *map(node_daemon, self.node_names)]


def node_daemon(name: str) -> str:
    return f"node-{name}"


def read_layout(home: Home) -> Layout:
    path = Path(home.state, "layout.json")
    try:
        return msgspec.json.decode(path.read_bytes(), type=Layout)
    except (FileNotFoundError, NotADirectoryError):
        return Layout()
    except (OSError, msgspec.DecodeError) as error:
        raise PackhorseError(f"Cannot read {path}: {error}. Remove it to start with one node.") from None


def write_layout(home: Home, layout: Layout) -> None:
    draft = Path(home.state, "layout.new")
    draft.write_bytes(msgspec.json.encode(layout))
    draft.replace(draft.with_suffix(".json"))


def running_pid(home: Home, daemon: str) -> int | None:
    """The daemon's pid, or None if it does not run. It is 0 for the moment in which the daemon is starting."""
    try:
        with open(_lock_path(home, daemon), "rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(lock.read() or 0)
    except (FileNotFoundError, NotADirectoryError):
        pass
    return None


@contextmanager
def exclusively(home: Home) -> Iterator[None]:
    """Makes the cluster's folders, and keeps everyone else from starting or stopping it."""
    try:
        os.makedirs(home.state, 0o700, exist_ok=True)
        with open(os.path.join(home.state, "start.lock"), "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _make_run_folder(home)
            yield
    except OSError as error:
        where = error.filename or home.state
        raise Unavailable(f"Cannot use {where}: {error.strerror}. PACKHORSE_HOME chooses another folder.") from None


def start(home: Home, *, announce: bool = False, unless_stopped: bool = False) -> None:
    if unless_stopped and not os.path.isdir(home.state):
        raise Unavailable(f"The cluster's folder {home.state} has been removed.")
    with exclusively(home):
        if unless_stopped and os.path.exists(home.stopped):
            raise Unavailable("The cluster was stopped. Its jobs go on after `packhorse up`.")
        if start_missing(home) and announce and sys.stderr.isatty() and sys.stdout.isatty():
            print("Started a personal cluster. `packhorse down` stops it.", file=sys.stderr)


def start_missing(home: Home) -> bool:
    """Start whatever does not run, and return when it is ready. The caller holds `exclusively`."""
    if home.runs_this_process():
        raise Unavailable("A task cannot start its own cluster: the daemons would be killed with the task.")
    layout = read_layout(home)
    Path(home.stopped).unlink(missing_ok=True)
    Path(home.starting).touch()
    try:
        started = [daemon for daemon in layout.daemons if _spawn(home, daemon)]
        deadline = time.monotonic() + _START_SECONDS
        while not _is_ready(home, layout, started):
            for daemon in layout.daemons:
                if running_pid(home, daemon) is None:
                    if daemon in started:
                        raise Unavailable(_failure(home, daemon))
                    started += [daemon] * _spawn(home, daemon)  # It was still dying when we first looked.
            if time.monotonic() > deadline:
                raise Unavailable(f"The cluster did not become ready. Its logs are in {home.state}.")
            time.sleep(0.01)
    finally:
        Path(home.starting).unlink(missing_ok=True)
    return bool(started)


def probe(home: Home) -> Client:
    """A client that starts nothing, and gives up quickly."""
    return Client(LocalEndpoint(home, may_start=False), retry_seconds=0, reply_seconds=5)


def is_on_network(path: str) -> bool:
    target, longest, kind = os.path.realpath(path) + "/", -1, ""
    for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines():
        _, mount, system = line.split()[:3]
        mount = mount.replace("\\040", " ").rstrip("/") + "/"
        if target.startswith(mount) and len(mount) >= longest:
            longest, kind = len(mount), system
    return kind.startswith(_NETWORK_FILE_SYSTEMS)


def _make_run_folder(home: Home) -> None:
    if os.path.isdir(home.run) and os.stat(home.run).st_uid == os.getuid():
        return
    Path(home.run).unlink(missing_ok=True)
    if is_on_network(home.state):
        # Not XDG_RUNTIME_DIR, which is removed at logout while the cluster runs on.
        os.symlink(
            tempfile.mkdtemp(prefix="packhorse-", dir="/dev/shm" if os.path.isdir("/dev/shm") else None), home.run
        )
    else:
        os.mkdir(home.run, 0o700)


def _lock_path(home: Home, daemon: str) -> str:
    return os.path.join(home.run, f"{daemon}.lock")


def _spawn(home: Home, daemon: str) -> bool:
    if running_pid(home, daemon) is not None:
        return False
    with open(_lock_path(home, daemon), "wb") as lock, open(home.log(daemon), "ab") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Only a passing `running_pid` can be in the way.
        subprocess.run(
            [sys.executable, "-P", "-m", "packhorse.cli.daemon", home.root, daemon, str(lock.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env={name: os.environ[name] for name in _INHERITED if name in os.environ},
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    return True


def _is_ready(home: Home, layout: Layout, started: list[str]) -> bool:
    with suppress(Unavailable), closing(probe(home)) as client:
        cluster = client.cluster()
        if cluster.stopping:  # After an interrupted `down`. It will exit, and then be started again.
            return False
        connected = {node.name: node.pid for node in cluster.nodes if node.connected}
        # An older node manager that does not answer, frozen perhaps, is the head's affair and holds up nobody for long.
        patient = time.time() - os.path.getmtime(home.starting) < 5
        awaited = (name for name in layout.node_names if patient or node_daemon(name) in started)
        return all(connected.get(name, -1) == running_pid(home, node_daemon(name)) for name in awaited)
    return False


def _failure(home: Home, daemon: str) -> str:
    lines = Path(home.log(daemon)).read_text(errors="replace").strip().splitlines() or [""]
    with suppress(msgspec.DecodeError, KeyError):  # The log may be JSON lines.
        lines[-1] = msgspec.json.decode(lines[-1], type=dict)["message"]
    _, explained, reason = lines[-1].partition(FAILURE_PREFIX)
    return reason if explained else f"The {daemon} process stopped as it started. See {home.log(daemon)}: {lines[-1]}"

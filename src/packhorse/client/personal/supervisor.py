"""Starts the daemons of a personal cluster, and knows which of them run.

Each daemon holds a lock for as long as it lives. Whoever starts it takes that lock first and hands it over, so there is
no moment at which two could be started.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from packhorse.client import machines
from packhorse.client.calls import Client
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.client.machines import is_on_network
from packhorse.client.personal import installations, logout, orphans, shims
from packhorse.model.errors import Unavailable
from packhorse.model.protocol.gpus import AUTOMATIC
from packhorse.system.files import read_json, write_private

if sys.platform != "win32":  # The commands that use this module are listed there too, and then refused.
    import fcntl

HEAD = "head"
FAILURE_PREFIX = "cannot start: "
"""Begins the line of its log in which a daemon explains why it gave up."""

_START_SECONDS = 120
_EXIT_SECONDS = 5
_LOCAL_PREFIX = "packhorse-"
_LOCAL_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
"""A logout removes XDG_RUNTIME_DIR, and empties /dev/shm. TMPDIR may belong to a job."""
_INHERITED = (
    *("PATH", "HOME", "LANG", "LC_ALL", "TZ", "PACKHORSE_LOG_FORMAT"),
    *("PYTHONPATH", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES"),
    *("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"),  # For `systemd-run`.
)


class Layout(Struct, frozen=True):
    """What `packhorse up` was last asked for."""

    nodes: int | None = None
    cores: int | None = None
    listen: tuple[str, int] | None = None
    gpus: str = AUTOMATIC
    memory_mb: int | None = None

    def node_names(self, home: Home) -> list[str]:
        return [f"node{number}" for number in range(1, self.nodes + 1)] if self.nodes is not None else [home.name]

    def daemons(self, home: Home) -> list[str]:
        return [HEAD, *map(node_daemon, self.node_names(home))]


class _FailedStart(Unavailable):
    """The cluster did not start, for a cause that may pass."""


def node_daemon(name: str) -> str:
    return f"node-{name}"


def read_layout(home: Home) -> Layout:
    return read_json(Path(home.state, "layout.json"), Layout, "Remove it to start with one node.") or Layout()


def write_layout(home: Home, layout: Layout) -> None:
    write_private(Path(home.state, "layout.json"), msgspec.json.encode(layout))


def lock_path(home: Home, daemon: str) -> str:
    return os.path.join(home.run, f"{daemon}.lock")


def running_pid(home: Home, daemon: str) -> int | None:
    return machines.lock_holder(lock_path(home, daemon))


@contextmanager
def exclusively(home: Home) -> Iterator[None]:
    """Makes the cluster's folders, and keeps everyone else from starting or stopping it."""
    try:
        os.makedirs(home.state, 0o700, exist_ok=True)
        with open(os.path.join(home.state, "start.lock"), "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _make_run_folder(home)
            machines.claim(home.state)
            yield
    except OSError as error:
        where = error.filename or home.state
        raise Unavailable(f"Cannot use {where}: {error.strerror}. PACKHORSE_HOME chooses another folder.") from None


def start(home: Home, *, announce: bool = False, unless_stopped: bool = False) -> None:
    """With `unless_stopped`, it mends a cluster that has run, and raises OSError if a later try may succeed."""
    if unless_stopped and not os.path.isdir(home.state):
        raise Unavailable(f"The cluster's folder {home.state} has been removed.")
    try:
        with exclusively(home):
            if unless_stopped and os.path.exists(home.stopped):
                raise Unavailable("The cluster was stopped. Its jobs go on after `packhorse up`.")
            if start_missing(home) and announce and sys.stderr.isatty() and sys.stdout.isatty():
                print("Started a personal cluster. `packhorse down` stops it.", file=sys.stderr)
    except _FailedStart as error:
        if unless_stopped:
            raise ConnectionRefusedError(str(error).rstrip(".")) from None
        raise


def start_missing(home: Home, *, change_over: bool = False) -> bool:
    """Start whatever does not run, and return when it is ready. The caller holds `exclusively`.

    Daemons of another installation are replaced, which ends no task. If they work, that takes `change_over`: commands
    that wait for the head come here whenever it restarts, and those of two installations would take turns for ever.
    """
    if home.runs_this_process():
        raise Unavailable("A task cannot start its own cluster: the daemons would be killed with the task.")
    layout = read_layout(home)
    daemons = layout.daemons(home)
    Path(home.stopped).unlink(missing_ok=True)
    Path(home.starting).touch()
    try:
        insist = change_over or not _is_ready(home, layout, [])
        if insist or installations.should_take_over(home):
            _take_over(home, daemons, insist=insist)
        shims.mend(home)
        started = [daemon for daemon in daemons if _spawn(home, daemon)]
        deadline = time.monotonic() + _START_SECONDS
        while not _is_ready(home, layout, started):
            for daemon in daemons:
                if running_pid(home, daemon) is None:
                    if daemon in started:
                        raise _failure(home, daemon)
                    if _spawn(home, daemon):  # It was still dying when we first looked.
                        started.append(daemon)
            if time.monotonic() > deadline:
                raise Unavailable(f"The cluster did not become ready. Its logs are in {home.state}.")
            time.sleep(0.01)
    finally:
        Path(home.starting).unlink(missing_ok=True)
    return bool(started)


def probe(home: Home) -> Client:
    """A client that starts nothing, and gives up quickly."""
    return Client(LocalEndpoint(home), retry_seconds=0, reply_seconds=5)


def end_daemons(home: Home, daemons: list[str]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        signal_daemons(home, daemons, number)
        deadline = time.monotonic() + _EXIT_SECONDS
        while any(running_pid(home, daemon) is not None for daemon in daemons) and time.monotonic() < deadline:
            time.sleep(0.01)


def signal_daemons(home: Home, daemons: list[str], number: int) -> None:
    for daemon in daemons:
        if pid := running_pid(home, daemon):
            with suppress(ProcessLookupError):
                os.kill(pid, number)


def end_orphans(home: Home) -> None:
    """End all that is left of a cluster whose run folder has gone. The daemons go first, as they start the rest."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while (daemons := orphans.daemons(home)) and time.monotonic() < deadline:
        for pid in daemons:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    if folders := orphans.socket_folders(home):
        subprocess.run([sys.executable, "-P", "-m", "packhorse.node.posix.teardown", *folders], cwd="/")


def local_folder(home: Home) -> str | None:
    """The folder that was made to stand in for the run folder of a cluster on a network file system."""
    folder = os.path.realpath(home.run)
    return folder if os.path.basename(folder).startswith(_LOCAL_PREFIX) else None


def _make_run_folder(home: Home) -> None:
    if os.path.isdir(home.run) and os.stat(home.run).st_uid == os.getuid():
        return
    if not home.runs_this_process():
        end_orphans(home)
    Path(home.run).unlink(missing_ok=True)
    if is_on_network(home.state):
        local = (each for each in _LOCAL_FOLDERS if os.access(each, os.W_OK) and not is_on_network(each))
        os.symlink(tempfile.mkdtemp(prefix=_LOCAL_PREFIX, dir=next(local, None)), home.run)
    else:
        os.mkdir(home.run, 0o700)


def _take_over(home: Home, daemons: list[str], *, insist: bool) -> None:
    ours = installations.own()
    if ours.stamp is None:
        if any(running_pid(home, daemon) is None for daemon in daemons):
            raise _FailedStart(f"The installation at {sys.prefix} has gone, so it cannot start the cluster.")
    elif not ours.is_same(theirs := installations.recorded(home, installations.IN_USE)):
        # Without the record, as on a full disk, every command would replace the daemons anew.
        if installations.record(home, installations.IN_USE, ours) or insist:
            end_daemons(home, daemons)
        if theirs and theirs.is_intact():
            installations.record(home, installations.SPARE, theirs)


def _spawn(home: Home, daemon: str) -> bool:
    if running_pid(home, daemon) is not None:
        return False
    with open(lock_path(home, daemon), "wb") as lock, open(home.log(daemon), "ab") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Only a passing `running_pid` can be in the way.
        subprocess.run(
            [*logout.shelter(), sys.executable, "-P", "-m", orphans.DAEMON, home.root, daemon, str(lock.fileno())],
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
        awaited = (name for name in layout.node_names(home) if patient or node_daemon(name) in started)
        return all(connected.get(name, -1) == running_pid(home, node_daemon(name)) for name in awaited)
    return False


def _failure(home: Home, daemon: str) -> Unavailable:
    lines = Path(home.log(daemon)).read_text(errors="replace").strip().splitlines() or [""]
    with suppress(msgspec.DecodeError, KeyError):  # The log may be JSON lines.
        lines[-1] = msgspec.json.decode(lines[-1], type=dict)["message"]
    _, explained, reason = lines[-1].partition(FAILURE_PREFIX)
    if explained:
        return Unavailable(reason)
    return _FailedStart(f"The {daemon} process stopped as it started. See {home.log(daemon)}: {lines[-1]}")

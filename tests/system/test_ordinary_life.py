"""A personal cluster through logouts, new host names, new installations, deleted folders and restarts."""

import fcntl
import os
import re
import shutil
import signal
import site
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

import packhorse
from packhorse.client import machines, transport
from packhorse.client.calls import Client
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.client.personal import logout, supervisor
from packhorse.system.host_names import host_name
from tests.support.cluster import is_alive, needs_program, until_file, wait_until


@contextmanager
def machine(name):
    """The words that run a command on a machine with a host name of its own."""
    if os.getuid():
        pytest.skip("only root can name a machine")
    words = "unshare", "--uts", "sh", "-ec", f"hostname {name}; echo; exec cat"
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield "nsenter", "--uts", "--target", holder.pid


def test_a_renamed_machine_keeps_its_cluster_and_its_clone_does_not_share_it(cluster):
    with machine("at-home") as laptop, machine("clone") as clone:
        try:
            script = f"touch started; {until_file('go')}; srun echo stepped"
            cluster.run(*laptop, "packhorse", "sbatch", "-o", "out", "--wrap", script)
            wait_until((cluster.work / "started").exists)
            cluster.run(*laptop, "hostname", "at-office")
            assert f"stopped. Folder: {cluster.home}/clone" in cluster.run(*clone, "packhorse", "status").stdout
            (cluster.work / "go").touch()
            cluster.run(*laptop, "packhorse", "wait", 1)
            assert cluster.lines("out") == ["stepped"]
        finally:
            cluster.run(*laptop, "packhorse", "down")
    assert os.listdir(cluster.home) == ["at-home"]


@pytest.mark.parametrize(
    ("boot", "record", "ours"),
    [
        ({}, {}, True),
        ({"id": "earlier"}, {}, True),
        ({"id": "earlier"}, {"on_network": True}, True),
        ({"id": "a clone's"}, {"on_network": True, "cards": frozenset({"theirs"})}, False),
        ({"id": "another's", "machine_id": "another"}, {}, False),
        ({"namespace": 1}, {}, False),
        ({"id": "earlier", "machine_id": "before a reinstallation"}, {"name": host_name()}, True),
    ],
)
def test_a_folder_of_another_name_is_used_only_by_the_machine_that_had_it(tmp_path, monkeypatch, boot, record, ours):
    monkeypatch.setattr(machines, "_cards", lambda: frozenset({"ours"}))
    (state := tmp_path / "earlier-name").mkdir()
    machines.claim(str(state))
    here = msgspec.json.decode((state / "machine.json").read_bytes(), type=machines.Machine)
    there = replace(here, boot=replace(here.boot, **boot), **{"name": "earlier-name"} | record)
    (state / "machine.json").write_bytes(msgspec.json.encode(there))
    assert Home(str(tmp_path)).name == ("earlier-name" if ours else host_name())
    if not ours:  # Nor does its name entitle us to it, once its machine goes by another.
        state.rename(tmp_path / host_name())
        assert Home(str(tmp_path)).name == f"{host_name()}-2"


def test_a_folder_whose_daemons_run_in_another_boot_is_a_clones(tmp_path):
    (state := tmp_path / "clone").joinpath("run").mkdir(parents=True)
    machines.claim(str(state))
    here = msgspec.json.decode((state / "machine.json").read_bytes(), type=machines.Machine)
    there = replace(here, name="clone", boot=replace(here.boot, id="another"))
    (state / "machine.json").write_bytes(msgspec.json.encode(there))
    with (state / "run/head.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert Home(str(tmp_path)).name == host_name()
    assert Home(str(tmp_path)).name == "clone"


def test_a_folder_that_has_no_record_of_its_machine_is_taken_unless_it_is_shared(tmp_path):
    for name in ("a-shared", "b-local"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "start.lock").touch()
    (tmp_path / "a-shared/run").symlink_to(tmp_path / "on another machine")
    assert Home(str(tmp_path)).name == "b-local"
    (tmp_path / "a-shared").rename(tmp_path / host_name())
    assert Home(str(tmp_path)).name == host_name()


def install(folder):
    """A virtual environment with a copy of the package. Returns the words that run its `packhorse`."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    shutil.copytree(packhorse.__path__[0], packages / "packhorse")
    (packages / "rest.pth").write_text(site.getsitepackages()[0])
    return folder / "bin/python", "-m", "packhorse"


def test_a_running_job_goes_on_when_its_installation_is_upgraded_and_then_removed(cluster, tmp_path):
    old = install(tmp_path / "old")
    script = f"echo once >> starts; {until_file('go')}; srun echo stepped"
    cluster.run(*old, "shims", "shims")
    cluster.run("shims/sbatch", "-o", "out", "--wrap", script)
    wait_until(lambda: cluster.lines("starts"))
    home, first = Home(str(cluster.home)), cluster.pid()
    cluster.packhorse("jobs")
    supervisor.start(home, unless_stopped=True)  # As a waiting command does, if it was away during a restart.
    assert cluster.pid() == first  # Two installations that both work do not take turns.

    next(tmp_path.glob("old/lib/*/*/packhorse/__init__.py")).touch()
    cluster.run(*old, "jobs")
    assert not is_alive(first)

    second = cluster.pid()
    shutil.rmtree(tmp_path / "old")
    wait_until(lambda: not is_alive(second) and not os.path.exists(home.starting), "the spare to take over")
    (cluster.work / "go").touch()
    cluster.wait(1)
    assert (cluster.lines("starts"), cluster.lines("out")) == (["once"], ["stepped"])
    assert cluster.run("shims/srun", "echo", "mended").stdout == "mended\n"


def test_commands_leave_the_daemons_alone_while_their_installation_cannot_be_recorded(shared):
    shared.packhorse("up")
    head, record = shared.pid(), Path(Home(str(shared.home)).run, "installation")
    record.rename(kept := record.with_name("kept"))
    record.mkdir()  # Like a full disk, it takes no record.
    try:
        shared.packhorse("jobs")
        assert shared.pid() == head
    finally:
        record.rmdir()
        kept.rename(record)


def test_a_deleted_folder_leaves_no_process_whether_or_not_a_new_cluster_takes_its_place(cluster):
    words = "packhorse", "run", "--", "sh", "-c", "(setsid sleep 1000 &); echo started; exec sleep 1000"
    with cluster.started(*words) as waiting:
        assert waiting.stdout.readline() == b"started\n"
        old = [process.pid for process in cluster.processes()]
        for pid in (waiting.pid, cluster.pid(), cluster.pid(host_name())):  # So that the new cluster comes first.
            os.kill(pid, signal.SIGSTOP)
        shutil.rmtree(cluster.home)
        assert cluster.submit("touch started; setsid sleep 1000") == 1
        assert not any(map(is_alive, old))
        waiting.send_signal(signal.SIGCONT)
        assert b"has been removed" in waiting.communicate(timeout=60)[1]  # It does not wait for the new job 1.
    wait_until((cluster.work / "started").exists)
    shutil.rmtree(cluster.home)
    wait_until(lambda: not cluster.processes(), "every process to end")
    assert not cluster.home.exists()


def test_a_ramdisk_is_out_of_reach_of_a_logout_where_systemd_runs():
    if os.getuid():
        pytest.skip("only root can mount")
    program = (
        "from packhorse.node.posix.hooks.scratch import *; print(shelter(p := '/dev/shm/packhorse-1'), *places(p))"
    )
    script = 'mount -t tmpfs none /run; "$@"; mkdir -p /run/systemd/system; "$@"; cat /run/tmpfiles.d/*'
    words = "unshare", "--mount", "sh", "-ec", script, "sh", sys.executable, "-c", program
    assert subprocess.run(words, check=True, capture_output=True, text=True).stdout.splitlines() == [
        "/dev/shm/packhorse-1 /dev/shm/packhorse-1",
        "/run/packhorse-scratch/packhorse-1 /dev/shm/packhorse-1 /run/packhorse-scratch/packhorse-1",
        'x "/dev/shm/packhorse-*"',
    ]


def test_the_local_folder_of_a_network_home_outlasts_cleaning_and_is_made_again(cluster, tmp_path, monkeypatch):
    assert supervisor._LOCAL_FOLDERS[0] == "/tmp"  # A logout empties /dev/shm.
    (local := tmp_path / "tmp").mkdir()
    home = Home(str(cluster.home))
    monkeypatch.setattr(supervisor, "is_on_network", lambda path: path == home.state)
    monkeypatch.setattr(supervisor, "_LOCAL_FOLDERS", [str(local)])
    supervisor.start(home)
    (folder,) = local.iterdir()
    (local / "unused").touch()
    (tmp_path / "ageing.conf").write_text(f"e {local} - - - 0\n")
    subprocess.run([needs_program("systemd-tmpfiles"), "--clean", tmp_path / "ageing.conf"], check=True)
    assert (list(local.iterdir()), (folder / "head.sock").exists()) == ([folder], True)

    cluster.submit("echo run >> runs; [ -e go ] || sleep 1000")
    wait_until(lambda: cluster.lines("runs"))
    (cluster.work / "go").touch()
    shutil.rmtree(folder)
    wait_until(lambda: len(cluster.lines("runs")) == 2, "the job to go on without a command")
    cluster.wait(1)


@pytest.mark.parametrize(
    ("unit", "kills", "ends"),
    [
        ("user.slice/user-1.slice/session-3.scope", "b true", True),
        ("user.slice/user-1.slice/session-3.scope", "b false", False),
        ("user.slice/user-1.slice/user@1.service/app.slice/vte-spawn-1.scope", "b false", True),
        ("user.slice/user-1.slice/user@1.service/packhorse.slice/run-1.scope", "b true", False),
        ("user.slice/user-1.slice/user@1.service/app.slice/mine.service", "b true", False),
        ("system.slice/docker-1.scope", "b true", False),
    ],
)
def test_daemons_are_moved_only_from_where_a_logout_would_end_them(monkeypatch, unit, kills, ends):
    monkeypatch.setattr(logout, "_ask", lambda *_: kills)
    assert logout._ends_at_logout(f"0::/{unit}\n") is ends


@pytest.mark.parametrize(("lingers", "changed"), [("yes", False), ("no", True)])
def test_lingering_is_turned_on_only_if_it_is_off_and_the_user_is_told(monkeypatch, capsys, lingers, changed):
    asked = []
    monkeypatch.setattr(logout, "_ask", lambda *words: asked.extend(words) or lingers)
    logout._linger()
    assert ("enable-linger" in asked, "disable-linger" in capsys.readouterr().err) == (changed, changed)


class BreakableEndpoint(LocalEndpoint):
    """Each time that a long poll is sent, most of a minute passes and the connection breaks."""

    def __init__(self, home):
        super().__init__(home)
        self.breaks = 0

    def open(self):
        endpoint = self

        class Breaking(socket.socket):
            def sendall(self, data):
                if re.search(rb"wait=(?!0[ &])", data):
                    endpoint.breaks += 1
                    raise TimeoutError if endpoint.breaks == 3 else ConnectionResetError  # As after a laptop's sleep.
                super().sendall(data)

        return Breaking(fileno=super().open().detach())


def test_a_wait_outlasts_any_number_of_short_breaks(shared, monkeypatch):
    job_id, endpoint = shared.submit(until_file("enough")), BreakableEndpoint(Home(str(shared.home)))
    monkeypatch.setattr(transport, "time", SimpleNamespace(monotonic=lambda: 40 * endpoint.breaks, sleep=time.sleep))
    with closing(Client(endpoint)) as client, ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.wait, job_id, 60)
        wait_until(lambda: endpoint.breaks > 5 or waiting.done())
        (shared.work / "enough").touch()
        assert waiting.result().state == "Finished"

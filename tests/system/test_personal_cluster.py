"""`packhorse up`, `down` and `status`, and how a command finds its head."""

import json
import os
import signal
import socket
import sqlite3
from contextlib import closing

import pytest

from packhorse import Sweep, TaskSpec
from packhorse.node.posix.process.account import current_account
from tests.support.cluster import RealCluster, is_alive, until_file, wait_until


@pytest.fixture
def closed_port():
    """A loopback port that is ours, and on which nothing listens."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # So that a head may still take it.
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def test_status_and_down_start_nothing_and_create_nothing(cluster):
    status = cluster.status()
    assert (status["head"]["pid"], status["nodes"]) == (None, [])
    assert cluster.packhorse("status").stdout.startswith("Head: stopped.")
    assert cluster.packhorse("down").stdout == "Packhorse is down.\n"
    assert not cluster.home.exists()


def test_status_and_down_say_when_other_commands_use_another_head(cluster):
    assert cluster.packhorse("status").stderr == ""
    for command in ("status", "down"):
        note = cluster.packhorse(command, env={"CCP_SCHEDULER": "localhost:1"}).stderr
        assert note == "Note: this is your personal cluster. Other commands use the head at localhost:1.\n"


def test_up_starts_only_what_is_missing_and_remembers_its_options(cluster):
    assert cluster.packhorse("up", "--nodes", 2, "--cores", 3).stdout == "Packhorse is up: 2 nodes, 6 cores.\n"
    before = cluster.status()
    assert [(node["name"], node["state"], node["cores"]) for node in before["nodes"]] == [
        ("node1", "Online", 3),
        ("node2", "Online", 3),
    ]
    rows = [line.split() for line in cluster.packhorse("status").stdout.splitlines()[1:]]
    assert rows[:2] == [
        ["Node", "State", "Pid", "Cores", "Busy"],
        ["node1", "Online", str(cluster.pid("node1")), "3", "0"],
    ]
    cluster.kill("node2")
    assert cluster.packhorse("up").stdout == "Packhorse is up: 2 nodes, 6 cores.\n"
    after = cluster.status()
    assert (after["head"], after["nodes"][0]) == (before["head"], before["nodes"][0])
    assert is_alive(after["nodes"][1]["pid"])


def test_up_replaces_nodes_only_when_no_job_runs_on_them(cluster):
    cluster.up(nodes=2)
    job_id = cluster.submit(f"touch started; {until_file('go')}")
    wait_until((cluster.work / "started").exists)
    assert "Jobs are running" in cluster.packhorse("up", "--nodes", 1, status=1).stderr
    (cluster.work / "go").touch()
    cluster.wait(job_id)
    assert cluster.packhorse("up", "--nodes", 1, "--cores", 5).stdout == "Packhorse is up: 1 node, 5 cores.\n"


@pytest.mark.parametrize("head", ["well", "dead", "frozen"])
def test_down_leaves_no_process_and_interrupted_work_runs_again_after_up(cluster, head):
    cluster.up(TaskCancelGracePeriod=0.2)
    command = f"trap '' TERM; echo {{}} >> ran; [ {{}} -gt 2 ] || exit 0; (setsid sleep 1000 &); {until_file('go')}"
    with cluster.api() as api:
        job = api.submit(TaskSpec(command, sweep=Sweep(1, 4), workdir=str(cluster.work)))
        wait_until(lambda: len(cluster.lines("ran")) == 4 and job.info().counts.finished == 2, "the long runs to start")
    if head == "dead":
        cluster.kill()
    elif head == "frozen":
        os.kill(cluster.pid(), signal.SIGSTOP)
    cluster.packhorse("down")
    assert (cluster.processes(), cluster.status()["head"]["pid"]) == ([], None)
    (cluster.work / "go").touch()
    cluster.packhorse("up")
    cluster.wait(job.id)
    assert sorted(cluster.lines("ran")) == ["1", "2", "3", "3", "4", "4"]


def test_a_waiting_command_does_not_undo_down(cluster):
    cluster.up()
    with cluster.started("packhorse", "run", "--", "sh", "-c", "echo started; exec sleep 1000") as command:
        assert command.stdout.readline() == b"started\n"
        cluster.packhorse("down")
        assert b"The cluster was stopped" in command.communicate(timeout=60)[1]
    assert (command.returncode, cluster.processes()) == (1, [])


def test_twenty_racing_commands_start_one_cluster_and_print_only_their_ids(cluster):
    commands = [cluster.popen("job", "submit", "true") for _ in range(20)]
    said = [command.communicate(timeout=150) for command in commands]
    assert [(command.returncode, errors) for command, (_, errors) in zip(commands, said, strict=True)] == [
        (0, b"")
    ] * 20
    assert sorted(int(output.split()[-1].rstrip(b".")) for output, _ in said) == list(range(1, 21))
    for job_id in range(1, 21):
        cluster.wait(job_id)
    daemons = [
        process.pid
        for process in cluster.processes()
        if "packhorse.daemons.personal_cluster" in process.info["cmdline"]
    ]
    status = cluster.status()
    assert sorted(daemons) == sorted([status["head"]["pid"], status["nodes"][0]["pid"]])


def test_the_home_folder_may_have_a_long_and_awkward_path(tmp_path):
    with closing(RealCluster(tmp_path / ("long " * 40) / "it's 100% é?#" / os.fsdecode(b"\xff"))) as cluster:
        said = cluster.packhorse("run", "--", "sh", "-c", 'printf %s "$PACKHORSE_HOME"').stdout
        assert said == str(cluster.home)
        cluster.kill()
        cluster.packhorse("wait", 1)


def test_a_home_folder_that_cannot_be_made_is_named(cluster):
    (cluster.work / "file").touch()
    said = cluster.packhorse("up", env={"PACKHORSE_HOME": str(cluster.work / "file" / "home")}, status=1).stderr
    assert f"Cannot use {cluster.work}/file/home" in said


@pytest.mark.parametrize("part", ["header", "jobs"])
def test_a_damaged_database_is_named_and_never_taken_for_an_empty_one(cluster, part):
    cluster.packhorse("run", "--", "true")
    cluster.packhorse("down")
    path = next(cluster.home.glob("*/packhorse.db"))
    with closing(sqlite3.connect(path)) as database:
        (size,) = database.execute("PRAGMA page_size").fetchone()
        pages = [page for (page,) in database.execute("SELECT rootpage FROM sqlite_master WHERE tbl_name = ?", [part])]
    sound = path.read_bytes()
    with path.open("r+b") as file:
        for page in pages or [1]:
            file.seek((page - 1) * size)
            file.write(b"\xa5" * size)
    said = cluster.packhorse("jobs", status=1).stderr
    assert f"The database {path}" in said
    assert "Restore a copy" in said
    path.write_bytes(sound)
    cluster.packhorse("wait", 1)


def test_a_named_head_that_cannot_be_reached_is_an_error_and_starts_nothing(cluster, closed_port):
    head = f"127.0.0.1:{closed_port}"
    attempts = [
        cluster.packhorse("run", "--scheduler", head, "--", "true", status=1),
        cluster.packhorse("--scheduler", head, "jobs", status=1),
        cluster.packhorse("--scheduler", head, "job", "list", status=1),
        cluster.packhorse("jobs", env={"CCP_SCHEDULER": head}, status=1),
        cluster.job("submit", f"/scheduler:{head}", "true", status=1),
    ]
    assert all(f"Cannot reach the head at {head}: Connection refused.\n" in each.stderr for each in attempts), attempts
    assert "it is not running" in cluster.packhorse("jobs", "--scheduler", "localhost", status=1).stderr
    assert not cluster.home.exists()


def test_https_needs_the_certificate_and_a_token(cluster, closed_port):
    head = f"127.0.0.1:{closed_port}"
    assert f"https://{head}" in cluster.packhorse("up", "--listen", head).stdout
    (token,) = cluster.packhorse("token", "create", current_account().name).stdout.splitlines()
    remote = {
        "PACKHORSE_HOME": str(cluster.work / "elsewhere"),
        "CCP_SCHEDULER": head,
        "PACKHORSE_CA_FILE": str(next(cluster.home.glob("*/authority.crt"))),
        "PACKHORSE_TOKEN": token,
    }
    said = cluster.packhorse("run", "--", "sh", "-c", "echo ${PACKHORSE_TOKEN-unset}; seq 9999", env=remote).stdout
    assert said.split() == ["unset", *map(str, range(1, 10000))]
    for change, advice in [
        ({"PACKHORSE_TOKEN": ""}, "needs a valid token"),
        ({"PACKHORSE_TOKEN": token[:-1]}, "needs a valid token"),
        ({"PACKHORSE_CA_FILE": "missing"}, "Cannot read the certificate"),
    ]:
        assert advice in cluster.packhorse("jobs", env=remote | change, status=1).stderr
    assert "serves only its owner" in cluster.packhorse("token", "create", "somebody-else", status=1).stderr
    assert not any(token.encode() in path.read_bytes() for path in cluster.home.glob("*/*") if path.is_file())
    cluster.kill()
    cluster.packhorse("up")
    assert [job["id"] for job in json.loads(cluster.packhorse("jobs", "--json", env=remote).stdout)] == [1]
    cluster.packhorse("up", "--listen", "off")
    assert "Connection refused" in cluster.packhorse("jobs", env=remote, status=1).stderr
    assert not (cluster.work / "elsewhere").exists()


def test_a_port_that_is_taken_is_reported_and_not_remembered(cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"Cannot listen on {address}" in cluster.packhorse("up", "--listen", address, status=1).stderr
        cluster.packhorse("run", "--", "true")

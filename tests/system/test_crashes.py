"""No acknowledged work is lost, and none runs twice, when the head or a node manager is killed."""

import os
import random
import signal
import sqlite3
import time
from contextlib import closing, suppress

import pytest

from packhorse import JobSpec, Sweep, TaskSpec, Unavailable
from packhorse.client.home import Home
from packhorse.client.personal import supervisor
from tests.support.cluster import busy_cores, is_alive, needs_program, until_file, wait_until


def start_held(cluster, api, name, code=0):
    """A job that notes its start, and exits with `code` once the file `name` exists. Also returns its pid."""
    command = f"echo $$ >> {name}.starts; {until_file(name)}; echo from {name}; exit {code}"
    job = api.submit(TaskSpec(command, workdir=str(cluster.work)))
    return job, int(wait_until(lambda: cluster.lines(f"{name}.starts"), f"{name} to start")[0])


def release(cluster, name, pid):
    (cluster.work / name).touch()
    wait_until(lambda: not is_alive(pid), f"{name} to exit")


def test_a_restarted_node_manager_collects_what_ended_and_adopts_what_runs(cluster):
    cluster.up(cores=4, TaskCancelGracePeriod=0.2)
    codes = {"before": 3, "during": 4, "after": 5}
    with cluster.api() as api:
        started = {name: start_held(cluster, api, name, code) for name, code in codes.items()}
        endless, endless_pid = start_held(cluster, api, "never")
        release(cluster, "before", started["before"][1])
        cluster.kill("node1")
        release(cluster, "during", started["during"][1])
        cluster.packhorse("up")
        started["during"][0].wait(60)
        assert (started["after"][0].info().state, is_alive(started["after"][1])) == ("Running", True)
        release(cluster, "after", started["after"][1])
        for name, (job, pid) in started.items():
            job.wait(60)
            (result,) = job.results()
            assert (result.exit_code, result.output) == (codes[name], f"from {name}\n".encode())
            assert cluster.lines(f"{name}.starts") == [str(pid)]
        endless.cancel()
        assert (endless.wait(60).state, is_alive(endless_pid)) == ("Canceled", False)
    assert busy_cores(cluster) == 0


def test_short_tasks_in_line_run_once_and_keep_their_own_output_across_a_restart(cluster):
    cluster.up()
    commands = [f"echo {number} >> starts; echo $CCP_TASKID" for number in range(1, 121)]
    commands[29] += "; seq 5000"  # More than a result carries.
    commands[39] += f"; {until_file('go')}"
    with cluster.api() as api:
        job = api.submit(*(TaskSpec(["sh", "-c", command], workdir=str(cluster.work)) for command in commands))
        wait_until(lambda: "40" in cluster.lines("starts"))
        cluster.kill("node1")
        cluster.packhorse("up")
        wait_until(lambda: job.info().counts.finished == 119, "all to pass the task that waits")
        (cluster.work / "go").touch()
        assert job.wait(60).state == "Finished"
        assert [result.task_id for result in job.results() if result.output != b"%d\n" % result.task_id] == [30]
    assert cluster.packhorse("logs", f"{job.id}.30").stdout.split() == ["30", *map(str, range(1, 5001))]
    assert sorted(map(int, cluster.lines("starts"))) == list(range(1, 121))


def test_a_task_that_died_with_its_node_manager_is_not_left_showing_as_running(cluster):
    cluster.up()
    with cluster.api() as api:
        job, _ = start_held(cluster, api, "go")
        head = cluster.pid()
        doomed = [process.pid for process in cluster.processes() if process.pid != head]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in filter(is_alive, doomed):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
        wait_until(lambda: not any(map(is_alive, doomed)))
        (cluster.work / "go").touch()
        cluster.packhorse("up")
        assert job.wait(60).state == "Finished"
    assert len(cluster.lines("go.starts")) == 2


def test_a_head_that_was_away_past_the_heartbeat_limit_loses_and_repeats_nothing(cluster):
    cluster.up(HeartbeatInterval=0.5, InactivityCount=6)
    with cluster.api() as api:
        (during, during_pid), (after, after_pid) = (start_held(cluster, api, name) for name in ("during", "after"))
        queued = api.submit(TaskSpec("echo once >> queued", workdir=str(cluster.work)))
        cluster.kill()
        limit = time.monotonic() + 3
        release(cluster, "during", during_pid)
        wait_until(lambda: time.monotonic() > limit, "the heartbeat limit to pass")
        cluster.packhorse("up")
        assert (during.wait(60).state, queued.wait(60).state) == ("Finished", "Finished")
        assert (after.info().state, is_alive(after_pid)) == ("Running", True)
        release(cluster, "after", after_pid)
        assert after.wait(60).state == "Finished"
        assert next(during.results()).output == b"from during\n"
    assert [len(cluster.lines(name)) for name in ("during.starts", "after.starts", "queued")] == [1, 1, 1]


def test_each_index_of_a_sweep_runs_once_although_daemons_are_killed_at_random(cluster):
    chance, home = random.Random(1), Home(str(cluster.home))
    cluster.up(nodes=2)
    victims = [["head"], ["node-node1"], ["head", "node-node1", "node-node2"], ["node-node2"]]
    chance.shuffle(victims)
    # Each stretch is let through only when all daemons are back, so that every kill meets a sweep at full speed.
    command = f"stretch=$((({{}} - 1) / 400)); {until_file('$stretch')}; echo {{}} >> ran"
    with cluster.api() as api:
        job = api.submit(TaskSpec(["sh", "-c", command], sweep=Sweep(1, 1600), workdir=str(cluster.work)))
        for stretch, daemons in enumerate(victims):
            pids = [supervisor.running_pid(home, daemon) for daemon in daemons]
            moment = 400 * stretch + chance.randint(1, 300)
            (cluster.work / str(stretch)).touch()
            wait_until(lambda moment=moment: len(cluster.lines("ran")) >= moment, "the sweep to advance")
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            wait_until(lambda pids=pids: not any(map(is_alive, pids)))
            cluster.packhorse("up")
        info = job.wait(120)
    assert (info.state, info.counts.finished) == ("Finished", 1600)
    assert sorted(map(int, cluster.lines("ran"))) == list(range(1, 1601))
    assert busy_cores(cluster) == 0


def test_a_waiting_command_outlives_the_head_and_shows_each_line_once(cluster):
    cluster.up()
    with cluster.started("packhorse", "run", "--", "sh", "-c", f"echo one; {until_file('go')}; echo two") as command:
        try:
            assert command.stdout.readline() == b"one\n"
            cluster.kill()
        finally:
            (cluster.work / "go").touch()
        assert (command.communicate(timeout=60), command.returncode) == ((b"two\n", b""), 0)


def test_a_request_that_cannot_be_committed_is_refused_and_the_head_carries_on(cluster):
    cluster.up()
    cluster.expects_tracebacks = True
    head = cluster.pid()
    with closing(sqlite3.connect(next(cluster.home.glob("*/packhorse.db")), timeout=60)) as database:
        database.execute(
            "CREATE TRIGGER refuse BEFORE INSERT ON jobs WHEN new.name = 'unlucky' "
            "BEGIN SELECT RAISE(ABORT, 'no room'); END"
        )
    with cluster.api() as api:
        running, pid = start_held(cluster, api, "go")
        with pytest.raises(Unavailable, match="was not done: no room"):
            api.submit(TaskSpec("touch unlucky", workdir=str(cluster.work)), job=JobSpec(name="unlucky"))
        assert api.submit(TaskSpec("true")).wait(60).state == "Finished"
        release(cluster, "go", pid)
        assert running.wait(60).state == "Finished"
    assert "unlucky" not in cluster.packhorse("jobs").stdout
    assert (cluster.pid(), cluster.lines("go.starts"), (cluster.work / "unlucky").exists()) == (head, [str(pid)], False)


@pytest.mark.parametrize("victim", [None, "node1"])
def test_run_prints_all_of_a_large_output_across_a_crash(cluster, victim):
    cluster.up()
    with cluster.popen("packhorse", "run", "--", "seq", 2_000_000) as run:
        begun = run.stdout.read(100_000)
        cluster.wait(1)
        cluster.kill(victim)
        cluster.packhorse("up")
        assert begun + run.stdout.read() == b"".join(b"%d\n" % number for number in range(1, 2_000_001))
    assert run.returncode == 0


def test_a_node_manager_restarted_with_fewer_cpus_keeps_its_tasks(cluster):
    job = cluster.submit("echo start >> log; until [ -e go ]; do sleep 0.05; done")
    wait_until(lambda: cluster.lines("log"))
    cluster.kill(cluster.status()["nodes"][0]["name"])
    cluster.run(needs_program("taskset"), "-c", min(os.sched_getaffinity(0)), "packhorse", "up")
    (cluster.work / "go").touch()
    cluster.wait(job)
    assert cluster.lines("log") == ["start"]


def test_a_task_that_calls_job_waits_out_a_restart_of_the_head(cluster):
    job = cluster.up().submit("touch began; until [ -e go ]; do sleep 0.05; done; touch calling; job new")
    wait_until((cluster.work / "began").exists)
    cluster.kill()
    (cluster.work / "go").touch()
    wait_until((cluster.work / "calling").exists)
    cluster.packhorse("up")
    cluster.wait(job)
    assert cluster.results(job)[0].output == b"Created job, ID: 2\n"

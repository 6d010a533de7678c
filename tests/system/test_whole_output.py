"""Captured output is whole, or its reader fails and says what is missing."""

import http.client
import os
import signal
from contextlib import closing

import psutil
import pytest

from packhorse import TaskSpec
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from tests.support.cluster import until_file, wait_until

NUMBERS = "".join(f"{number}\n" for number in range(1, 300_001))
"""What `seq 300000` prints, which is a little under 2 MB."""
TWO_ATTEMPTS = (
    f"if [ -e tried ]; then echo right; else echo $CCP_JOBID > tried; echo partial; {until_file('never')}; fi"
)


def get(cluster, path):
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = LocalEndpoint(Home(str(cluster.home))).open()
        connection.request("GET", f"/api/v1{path}")
        reply = connection.getresponse()
        return reply.status, reply.read()


def kept(cluster):
    return list(cluster.home.glob("*/nodes/*/output/*.index"))


def test_one_line_of_100_mb_arrives_whole_and_is_never_held_in_memory(shared):
    size = 100 * 10**6
    script = f"head -c {size} /dev/zero; {until_file('go')}"
    with shared.started("packhorse", "run", "--sweep", "1-1", "--", "sh", "-c", script) as run:
        assert sum(run.stdout.read(10**6).count(0) for _ in range(100)) == size
        assert psutil.Process(run.pid).memory_info().rss < size
        (shared.work / "go").touch()
        assert (run.communicate(timeout=60), run.returncode) == ((b"", b""), 0)
    for index in kept(shared):
        index.with_suffix("").unlink()


def test_a_requeued_attempt_is_taken_out_of_a_file(shared):
    path = shared.work / "data"
    path.write_text("before\n")
    with path.open("ab") as file, shared.started("packhorse", "run", "sh", "-c", TWO_ATTEMPTS, stdout=file) as run:
        wait_until(lambda: "partial" in shared.lines("data"))
        shared.job("requeue", shared.lines("tried")[0])
        assert run.wait(60) == 0
    assert path.read_text() == "before\nright\n"


def test_a_requeued_attempt_that_is_already_in_a_pipe_fails_the_command(shared):
    with shared.started("packhorse", "run", "sh", "-c", TWO_ATTEMPTS) as run:
        assert run.stdout.readline() == b"partial\n"
        shared.job("requeue", job := shared.lines("tried")[0])
        assert f"{job}.1.1 was started again after 8 bytes".encode() in run.communicate(timeout=60)[1]
        assert run.returncode == 1
    assert shared.packhorse("logs", job).stdout == "right\n"


def test_an_attempt_that_may_be_retried_is_kept_out_of_a_pipe(shared):
    script = f"[ -e go ] && exec echo right; echo partial; echo waiting >&2; {until_file('go')}; false"
    with shared.started("packhorse", "run", "--retries", 1, "sh", "-c", script) as run:
        assert run.stderr.readline() == b"waiting\n"
        (shared.work / "go").touch()
        assert (run.stdout.read(), run.wait(60)) == (b"right\n", 0)


def test_no_run_breaks_into_one_whose_output_has_begun(shared, api):
    hog = api.submit(*[TaskSpec(until_file("go"))] * 5)
    wait_until(lambda: hog.info().counts.running == 5)
    script = f"echo $CCP_JOBID > job; echo a{{}}; [ {{}} = 2 ] || {{ {until_file('end')}; }}; echo b{{}}"
    with shared.started("packhorse", "run", "--sweep", "1-2", "sh", "-c", script) as run:
        assert run.stdout.readline() == b"a1\n"
        job = int(shared.lines("job")[0])
        (shared.work / "go").touch()
        wait_until(lambda: shared.info(job).counts.finished)
        (shared.work / "end").touch()
        assert (run.stdout.read(), run.wait(60)) == (b"b1\na2\nb2\n", 0)


def test_a_retry_into_a_new_file_gives_the_whole_job(shared):
    script = "echo $CCP_JOBID > job; [ {} = 1 -o -e mended ] && echo right {} || { echo wrong; false; }"
    shared.packhorse("run", "--sweep", "1-2", "sh", "-c", script, status=1)
    (shared.work / "mended").touch()
    shared.run("sh", "-c", "packhorse retry $(cat job) > data")
    assert shared.lines("data") == ["right 1", "right 2"]


def test_what_a_run_printed_before_its_runner_was_killed_is_kept(shared):
    script = f"seq 300000; echo $PPID > runner; {until_file('never')}"
    job = int(shared.packhorse("run", "--detach", "sh", "-c", script).stdout)
    wait_until(lambda: shared.packhorse("logs", job).stdout == NUMBERS and shared.lines("runner"))
    os.kill(int(shared.lines("runner")[0]), signal.SIGKILL)
    shared.wait(job, "Failed")
    assert shared.packhorse("logs", job).stdout == NUMBERS


def test_every_reader_fails_at_a_limit_and_after_pruning(cluster):
    cluster.up(OutputSpoolLimit=1)
    cause = f"lacks bytes 1,048,577 to {len(NUMBERS):,} of its output: node1 keeps no more"
    for command in (["run", "seq", 300_000], ["logs", 1], ["logs", "-f", 1]):
        done = cluster.packhorse(*command, status=1)
        assert (done.stdout == NUMBERS[: 2**20], f"Run 1.1.1 {cause}" in done.stderr) == (True, True)
    for flag in ("/all", "/interleaved"):
        assert cause in cluster.run("clusrun", flag, "seq 300000", status=1).stderr
    route = "/jobs/1/tasks/1/subtasks/1/output"
    with pytest.raises(http.client.IncompleteRead):
        get(cluster, route)
    status, body = get(cluster, f"{route}?offset={2**20}")
    assert (status, cause in body.decode()) == (410, True)
    assert get(cluster, f"{route}?attempt=another.1")[0] == 410

    cluster.cluscfg("setparams", "OutputSpoolTotal=0", "HeartbeatInterval=1", "InactivityCount=100")
    wait_until(lambda: not kept(cluster), "the output to be pruned")
    done = cluster.packhorse("logs", 1, status=1)
    assert (done.stdout, "lacks bytes 1 to" in done.stderr, "OutputSpoolTotal" in done.stderr) == ("", True, True)


def test_a_reader_that_has_paused_loses_nothing_to_pruning(cluster):
    cluster.up(HeartbeatInterval=1, InactivityCount=100)
    with cluster.started("packhorse", "run", "--sweep", "1-3", "seq", "-f", "%.0f", "{}", 1, 300_000) as run:
        first = run.stdout.readline()
        cluster.wait(1)
        cluster.wait(other := cluster.submit("seq 600000"))
        cluster.cluscfg("setparams", "OutputSpoolTotal=8")  # Either job's output fits, and the newer would be kept.
        # Asking with `logs` would itself spare that output.
        index = f"{cluster.results(other)[0].attempt.rpartition('.')[0]}.out.index"
        wait_until(lambda: index not in [path.name for path in kept(cluster)], "another job's output to go")
        cluster.packhorse("logs", other, status=1)
        assert (len((first + run.stdout.read()).split()), run.wait(60)) == (3 * 300_000 - 3, 0)


def test_a_reader_outlasts_any_number_of_breaks(shared, api, monkeypatch):
    job = api.submit(TaskSpec("seq 300000"))
    job.wait(60)
    (result,), transport = job.results(), job._client.transport
    whole = transport.stream

    def breaking(path, query):
        with closing(whole(path, query)) as chunks:
            yield (piece := next(chunks, b"")[:150_000])
        if piece:
            raise transport._unavailable(ConnectionResetError(), in_doubt=False)

    monkeypatch.setattr(transport, "stream", breaking)
    assert job.output(result).decode() == NUMBERS


def test_a_transfer_outlasts_its_head_and_output_outlasts_its_node(cluster):
    cluster.up(nodes=2)
    job = cluster.submit("/requestednodes:node2", "for _ in $(seq 10); do seq 300000; done")
    cluster.wait(job)
    with cluster.started("packhorse", "logs", job) as logs:
        first = logs.stdout.read(1000)
        cluster.kill()
        assert (first + logs.stdout.read() == NUMBERS.encode() * 10, logs.wait(60)) == (True, 0)
    cluster.up(nodes=1)
    assert cluster.packhorse("logs", job).stdout == NUMBERS * 10


def test_a_finished_run_that_is_replaced_by_a_silent_one_fails_the_command(shared):
    job = shared.new()
    shared.add(job, "/name:first", "[ -e mended ]")
    shared.add(job, "/depend:first", "[ -e mended ] || echo stale")
    shared.add(job, until_file("go"))
    shared.job("submit", f"/id:{job}")
    with shared.started("packhorse", "logs", "-f", job) as logs:
        assert logs.stdout.readline() == b"stale\n"
        wait_until(lambda: shared.info(job).counts.ended == 2)
        (shared.work / "mended").touch()
        shared.task("requeue", f"{job}.1")
        (shared.work / "go").touch()
        assert f"{job}.2.1 was started again".encode() in logs.communicate(timeout=60)[1]
        assert logs.returncode == 1

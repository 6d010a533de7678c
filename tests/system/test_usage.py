"""What real processes are found to have used."""

import csv
import json
import os
import re
import sys
from contextlib import closing, suppress

import pytest

from packhorse import TaskSpec
from packhorse.client.calls import Client
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.model.api.usage import Attempt, LiveQuery, LiveUse
from tests.support.cluster import wait_until

MB = 1024
WORKER = """
import mmap, os, signal, sys, time
def hold(megabytes): return b"x" * (megabytes << 20)
def burn(seconds):
    while time.process_time() < seconds: pass
def meet(name):
    open(f"{name}.ready.{os.getpid()}", "w").close()
    while not os.path.exists(f"{name}.go"): time.sleep(0.02)
"""


def python(code):
    return [sys.executable, "-S", "-c", WORKER + code]


def get(cluster, path, kind, query=None):
    with closing(Client(LocalEndpoint(Home(str(cluster.home))))) as client:
        return client.transport.call("GET", path, kind, query)


def live(cluster, job_id):
    return get(cluster, "/live-use", list[LiveUse], LiveQuery(job=job_id))


def await_ready(cluster, name, count):
    wait_until(lambda: len(list(cluster.work.glob(f"{name}.ready.*"))) == count, "the processes")


def run(cluster, command, meeting=None, count=1):
    """The result. With `meeting`, also the use so far while `count` processes wait there."""
    with cluster.api() as api:
        job = api.submit(TaskSpec(command, workdir=str(cluster.work)))
        seen = None
        if meeting:
            await_ready(cluster, meeting, count)
            (seen,) = live(cluster, job.id)
            (cluster.work / f"{meeting}.go").touch()
        assert job.wait(60).state == "Finished"
        (result,) = job.results()
    return (result, seen) if meeting else result


def test_processes_that_hold_memory_at_once_add_up_and_the_next_job_starts_afresh(shared):
    code = "os.fork() and os.fork(); data = hold(50); burn(0.2); meet('three')"
    result, seen = run(shared, python(code), "three", 3)
    assert 150 * MB < seen.memory_kb <= result.peak_memory_kb < 175 * MB
    assert seen.cpu_seconds > 0.5 and result.cpu_seconds > 0.6
    after = run(shared, ["true"])
    assert after.peak_memory_kb < 2 * MB and after.cpu_seconds < 0.1
    assert after.read_bytes < 20_000 and after.written_bytes == 0


def test_the_peak_of_a_tree_is_found_although_nobody_asks(shared):
    code = """
os.fork() and os.fork()
data = hold(40)
open(f"unasked.{os.getpid()}", "w").close()
while sum(name.startswith("unasked.") for name in os.listdir()) < 3: time.sleep(0.02)
time.sleep(2)
"""
    assert 120 * MB < run(shared, python(code)).peak_memory_kb < 145 * MB


def test_pages_that_forked_processes_share_count_once(shared):
    result, seen = run(shared, python("data = hold(60); os.fork() and os.fork(); meet('forks')"), "forks", 3)
    assert 60 * MB < seen.memory_kb <= result.peak_memory_kb < 85 * MB


def test_a_peak_between_two_samples_is_kept(shared):
    assert 80 * MB < run(shared, python("hold(80)")).peak_memory_kb < 100 * MB


def test_files_are_counted_as_bytes_and_not_as_memory(shared):
    code = """
with open("big", "w+b", buffering=0) as file:
    for _ in range(100): file.write(hold(1))
    file.seek(0)
    for _ in range(30): file.read(1 << 20)
    pages = mmap.mmap(file.fileno(), 0)
    pages.find(b"y", 0)
    meet("files")
os.unlink("big")
"""
    result, seen = run(shared, python(code), "files")
    assert result.peak_memory_kb < 20 * MB
    for use in (seen, result):
        assert (use.read_bytes >> 20, use.written_bytes >> 20) == (30, 100)


def test_children_for_which_nobody_waits_are_counted(shared):
    code = """
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
if os.fork() == 0: burn(0.4); meet("ignored"); os._exit(0)
try: os.wait()
except ChildProcessError: pass
"""
    assert 0.38 < run(shared, python(code), "ignored")[0].cpu_seconds < 0.7


def test_a_batch_job_uses_what_its_ranks_use(shared):
    (shared.work / "rank.py").write_text(WORKER + "data = hold(50); burn(0.3); meet('ranks')")
    script = f"srun {sys.executable} -S rank.py; srun -n1 false; true"
    job = int(shared.packhorse("sbatch", "--parsable", "-n2", "--wrap", script).stdout)
    await_ready(shared, "ranks", 2)
    seen = live(shared, job)
    assert sorted((use.step, use.rank) for use in seen) == [("", 0), ("0", 0), ("0", 1)]
    assert all(use.memory_kb > 50 * MB and use.cpu_seconds > 0.28 for use in seen if use.step)
    (shared.work / "ranks.go").touch()
    shared.wait(job)
    first, second, command = get(shared, f"/jobs/{job}/attempts", list[Attempt])
    assert (first.step, first.ranks, first.state, second.name, second.exit_code) == ("0", 2, "Finished", "false", 1)
    assert 50 * MB < first.largest_rank.peak_memory_kb < 60 * MB
    (result,) = shared.results(job)
    assert result.peak_memory_kb == command.peak_memory_kb + first.peak_memory_kb > 100 * MB
    assert result.cpu_seconds == pytest.approx(sum(each.cpu_seconds for each in (first, second, command)))


def test_top_and_show_tell_the_use_so_far_and_then_the_advice_can_be_pasted(shared):
    command = ["--", *python("data = hold(100); meet('shown')")]
    job = int(shared.packhorse("run", "--detach", "--name", "\x1b[31m[red]", "--memory", "1G", *command).stdout)
    await_ready(shared, "shown", 1)
    assert re.search(rf"\n{job} +\\x1b\[31m\[red\] +\S+ +1 +1 +0\.\d +10\dM ", shared.packhorse("top").stdout)
    assert re.search(r"\nMemory +1G +10\dM\n", shared.packhorse("show", job).stdout)

    screen, terminal = os.openpty()
    with (
        shared.started("packhorse", "top", job, stdout=terminal, env={"TERM": "xterm"}) as top,
        open(screen, "rb", 0) as seen,
    ):
        os.close(terminal)
        drawn = b""
        while f"{job}.1.1".encode() not in drawn:
            drawn += seen.read(4096)
        (shared.work / "shown.go").touch()
        with suppress(OSError):  # The terminal has been closed.
            while part := seen.read(4096):
                drawn += part
        assert top.wait(60) == 0 and drawn.endswith(f"Job {job} is Finished.\r\n".encode())

    (advice,) = json.loads(shared.packhorse("show", job, "--json").stdout)["advice"]
    assert re.fullmatch(r"asked for 1G, the largest run used 10\dM; try --memory 192M", advice)
    shared.packhorse("run", *advice.split()[-2:], *command)


def test_results_are_the_same_in_every_form_and_text_stays_text(shared):
    inputs = ["=1+1", 'a,"b";c', "-3+A1", "Zürich"]
    (shared.work / "inputs").write_text("\n".join(inputs))
    job = int(shared.packhorse("run", "--detach", "--each-line", "inputs", "--", "test", "{}", "!=", "-3+A1").stdout)
    shared.wait(job, "Failed")
    rows = json.loads(shared.packhorse("results", job, "--json").stdout)
    with shared.api() as api:
        assert list(api.job(job).rows()) == rows
    assert [(row["input"], row["exit_code"]) for row in rows] == list(zip(inputs, [0, 0, 1, 0], strict=True))
    cells = list(csv.DictReader(shared.packhorse("results", job, "--csv").stdout.splitlines()))
    assert [row["input"] for row in cells] == ["'=1+1", 'a,"b";c', "'-3+A1", "Zürich"]
    columns = ["index", "input", "state", "exit_code", "node", "seconds", "cpu_seconds", "peak_memory_mb"]
    table = shared.packhorse("results", job).stdout.splitlines()
    assert list(cells[0]) == list(rows[0]) == table[0].split() == columns
    assert table[3].split()[:4] == ["3", "-3+A1", "Failed", "1"]
    assert "There is no job 999" in shared.packhorse("results", 999, "--json", status=1).stderr

"""Measures Packhorse beside a baseline, turn and turn about, on a throw-away cluster with two slots.

Durability is as always: every reply and every order waits for a synced commit. The cluster's folder is made under
TMPDIR, so point that at a real disk. Usage: run.py [--rounds N] [NAME...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import psutil

import packhorse
from packhorse import JobSpec, Sweep, TaskSpec
from packhorse.client.calls import Client
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.model import api
from packhorse.model.arrays import IndexRange

BIN = Path(sys.executable).parent
TRUE, ECHO = "/bin/true", "/bin/echo"
SLOTS = 2


def command(*words: str) -> str:
    return subprocess.run([str(BIN / words[0]), *words[1:]], check=True, capture_output=True, text=True).stdout


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def interleaved(ours: Callable[[], float], baseline: Callable[[], float], rounds: int) -> tuple[float, float]:
    """The median of each, so that a drift in the machine's speed touches both alike."""
    pairs = [(ours(), baseline()) for _ in range(rounds)]
    return median(pair[0] for pair in pairs), median(pair[1] for pair in pairs)


def xargs_rate(count: int, program: str = TRUE) -> float:
    arguments = "".join(f"{index}\n" for index in range(count)).encode()
    words = ["xargs", f"-P{SLOTS}", "-n1", program]
    return count / seconds(lambda: subprocess.run(words, input=arguments, check=True, stdout=subprocess.DEVNULL))


def spawn_in_turn(count: int) -> None:
    variables = dict(os.environb)
    for index in range(count):
        os.waitpid(os.posix_spawn(TRUE, [TRUE, str(index)], variables), 0)


def finish(job: packhorse.Job, count: int = 1) -> None:
    info = job.wait()
    assert (info.state, info.counts.finished) == ("Finished", count), info


def report(work: str, ours: str, baseline: str, figure: float, target: str, limit: float, unit: str = " x") -> None:
    met = figure >= limit if target == ">=" else figure <= limit
    print(
        f"{work:<38}{ours:>12}{baseline:>14}{figure:>9.2f}{unit:<3}  {target} {limit:g}  {'met' if met else 'MISSED'}"
    )
    sys.stdout.flush()


def print_heading() -> None:
    print(f"{'Work':<38}{'Packhorse':>12}{'Baseline':>14}{'Figure':>11}   Target")


def peak_memory_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def daemons() -> list[psutil.Process]:
    """The head, then the node manager, then the fork server and its runners."""
    status = json.loads(command("packhorse", "status", "--json"))
    node = psutil.Process(status["nodes"][0]["pid"])
    return [psutil.Process(status["head"]["pid"]), node, *node.children(recursive=True)]


def sweep(cluster: packhorse.Cluster, rounds: int) -> None:
    measure_sweep(cluster, rounds, "Sweep of 20,000", [TRUE], JobSpec(), 1)


def sweep_as_xargs(cluster: packhorse.Cluster, rounds: int) -> None:
    """Each run gets an argument and the caller's environment, as from xargs. /bin/true then loads the locale."""
    job = JobSpec(env=dict(os.environ))
    measure_sweep(cluster, rounds, "  with xargs's argument and variables", [TRUE, "{}"], job, 1.15)


def study(cluster: packhorse.Cluster, rounds: int) -> None:
    """Both run the same shell, whose one line goes to the result's file or to nowhere."""
    count, points = 20_000, packhorse.grid({"rate": [f"1e-{power}" for power in range(20)], "seed": range(1000)})
    reporting = TaskSpec(["sh", "-c", """echo '{"loss": '{rate}', "n": '{seed}'}' > $PACKHORSE_RESULT"""], grid=points)
    plain = TaskSpec(["sh", "-c", """echo '{"loss": 0.1, "n": {}}' > /dev/null"""], sweep=Sweep(1, count))
    ours, base = interleaved(
        lambda: count / seconds(lambda: finish(cluster.submit(reporting), count)),
        lambda: count / seconds(lambda: finish(cluster.submit(plain), count)),
        rounds,
    )
    report("Grid of 20,000 that reports results", f"{ours:,.0f}/s", f"{base:,.0f}/s", ours / base, ">=", 0.9)


def measure_sweep(
    cluster: packhorse.Cluster, rounds: int, title: str, words: list[str], job: JobSpec, target: float
) -> None:
    count = 20_000
    task = TaskSpec(words, sweep=Sweep(1, count))
    ours, xargs = interleaved(
        lambda: count / seconds(lambda: finish(cluster.submit(task, job=job), count)), lambda: xargs_rate(count), rounds
    )
    report(title, f"{ours:,.0f}/s", f"{xargs:,.0f}/s", ours / xargs, ">=", target)


def ceiling(cluster: packhorse.Cluster, rounds: int) -> None:
    """What is left of the line above without a scheduler: a loop on each slot that only starts and awaits."""
    count = 20_000
    with ProcessPoolExecutor(SLOTS) as pool:
        loops, xargs = interleaved(
            lambda: count / seconds(lambda: list(pool.map(spawn_in_turn, [count // SLOTS] * SLOTS))),
            lambda: xargs_rate(count),
            rounds,
        )
    report("  by bare loops in Python", f"{loops:,.0f}/s", f"{xargs:,.0f}/s", loops / xargs, ">=", 1)


def printing_sweep(cluster: packhorse.Cluster, rounds: int) -> None:
    """The whole command, which shows each run's line, against xargs with the same program."""
    count = 10_000

    def run() -> None:
        printed = command("packhorse", "run", "--sweep", f"1-{count}", "--", ECHO, "{}")
        assert sorted(map(int, printed.split())) == list(range(1, count + 1))

    ours, xargs = interleaved(lambda: count / seconds(run), lambda: xargs_rate(count, ECHO), rounds)
    report("  each printing, by `packhorse run`", f"{ours:,.0f}/s", f"{xargs:,.0f}/s", ours / xargs, ">=", 1)


def tasks_rate(cluster: packhorse.Cluster, count: int, layers: int = 1) -> float:
    """One job of different tasks, with xargs's argument and variables. Each depends on two in the layer before."""
    width, job = count // layers, JobSpec(env=dict(os.environ))

    def task(index: int) -> TaskSpec:
        layer_before = (index // width - 1) * width
        parents = (f"t{layer_before + (index + step) % width}" for step in (0, 1) if index >= width)
        return TaskSpec([TRUE, str(index)], name=f"t{index}", depends_on=tuple(parents))

    return count / seconds(lambda: finish(cluster.submit(*map(task, range(count)), job=job), count))


def different_tasks(cluster: packhorse.Cluster, rounds: int) -> None:
    ours, xargs = interleaved(lambda: tasks_rate(cluster, 2000), lambda: xargs_rate(2000), rounds)
    report("2,000 different tasks in one job", f"{ours:,.0f}/s", f"{xargs:,.0f}/s", ours / xargs, ">=", 0.7)


def task_graph(cluster: packhorse.Cluster, rounds: int) -> None:
    ours, xargs = interleaved(lambda: tasks_rate(cluster, 2000, layers=10), lambda: xargs_rate(2000), rounds)
    report("  as a graph, ten layers deep", f"{ours:,.0f}/s", f"{xargs:,.0f}/s", ours / xargs, ">=", 0.5)


def jobs_rate(cluster: packhorse.Cluster, count: int) -> float:
    def submit_and_wait() -> None:
        for job in [cluster.submit(TaskSpec([TRUE])) for _ in range(count)]:
            finish(job)

    return count / seconds(submit_and_wait)


def separate_jobs(cluster: packhorse.Cluster, rounds: int) -> None:
    ours, xargs = interleaved(lambda: jobs_rate(cluster, 1000), lambda: xargs_rate(5000), rounds)
    report("1,000 one-task jobs", f"{ours:,.0f}/s", f"{xargs:,.0f}/s", ours / xargs, ">=", 0.35)


def jobs_together(cluster: packhorse.Cluster, rounds: int) -> None:
    count = 1000

    def submit_and_wait() -> None:
        infos = cluster.wait(cluster.submit_many([TaskSpec([TRUE])] * count))
        assert [info.state for info in infos] == ["Finished"] * count

    ours, xargs = interleaved(lambda: count / seconds(submit_and_wait), lambda: xargs_rate(5 * count), rounds)
    report("  through submit_many", f"{ours:,.0f}/s", f"{xargs:,.0f}/s", ours / xargs, ">=", 0.5)


def arrays(cluster: packhorse.Cluster, rounds: int) -> None:
    """The whole command, which fails unless every element has finished."""
    for count, target in ((1000, 0.35), (10_000, 0.5)):
        words = "packhorse", "sbatch", "--wait", f"--array=1-{count}", "--output=/dev/null", f"--wrap={TRUE}"
        taken, xargs = interleaved(partial(seconds, partial(command, *words)), partial(xargs_rate, 5000), rounds)
        ours = count / taken
        report(f"`sbatch --array` of {count:,}", f"{ours:,.0f}/s", f"{xargs:,.0f}/s", ours / xargs, ">=", target)


def big_array(cluster: packhorse.Cluster, rounds: int) -> None:
    client = Client(LocalEndpoint(Home()))

    def submit(array: api.Array | None) -> float:
        time.sleep(0.02)
        began = time.perf_counter()
        receipt = client.create_job(api.NewJob(tasks=[TaskSpec([TRUE])], array=array))
        taken, last = time.perf_counter() - began, receipt.array_id or receipt.job_id
        if array:
            client.stop_job(last, "cancel", api.JobStop(elements=[(receipt.job_id, last)]))
        return taken

    million = api.Array(indices=[IndexRange(1, 1_000_000)])
    ours, single = interleaved(lambda: submit(million), lambda: submit(None), 20 * rounds)
    report("Submit an array of 1,000,000", f"{ours * 1000:.2f} ms", f"{single * 1000:.2f} ms", ours / single, "<=", 2)
    receipt = client.create_job(api.NewJob(tasks=[TaskSpec([TRUE])], array=million))
    client.wait(receipt.job_id + 20_000)
    report("  head's peak memory, 20,000 into it", "", "", peak_memory_mb(daemons()[0].pid), "<=", 200, " MB")


def latency(cluster: packhorse.Cluster, rounds: int) -> None:
    def round_trip() -> None:
        job = cluster.submit(TaskSpec([TRUE]))
        finish(job)
        assert [result.exit_code for result in job.results()] == [0]

    def when_idle(action: Callable[[], object]) -> float:
        time.sleep(0.05)
        return seconds(action)

    ours, direct = interleaved(
        lambda: when_idle(round_trip), lambda: when_idle(lambda: subprocess.run([TRUE], check=True)), 30 * rounds
    )
    report("One job, submit to result", f"{ours * 1000:.2f} ms", f"{direct * 1000:.2f} ms", ours / direct, "<=", 6)


def big_submit(cluster: packhorse.Cluster, rounds: int) -> None:
    def submit(task: TaskSpec) -> float:
        time.sleep(0.02)
        jobs = []
        taken = seconds(lambda: jobs.append(cluster.submit(task)))
        jobs[0].cancel(force=True)
        jobs[0].wait()
        return taken

    million, one = TaskSpec([TRUE], sweep=Sweep(1, 1_000_000)), TaskSpec([TRUE])
    ours, single = interleaved(lambda: submit(million), lambda: submit(one), 20 * rounds)
    report("Submit a sweep of 1,000,000", f"{ours * 1000:.2f} ms", f"{single * 1000:.2f} ms", ours / single, "<=", 2)


def big_sweep(cluster: packhorse.Cluster, rounds: int) -> None:
    count = 1_000_000
    job = cluster.submit(TaskSpec([TRUE], sweep=Sweep(1, count)))
    taken = seconds(lambda: finish(job, count))
    peak = peak_memory_mb(daemons()[0].pid)
    report("Head's peak memory over that sweep", f"{count / taken:,.0f}/s", "", peak, "<=", 150, " MB")
    finish(fewer := cluster.submit(TaskSpec([TRUE], sweep=Sweep(1, count // 50))), count // 50)
    (taken, peak), (short, least) = list_results(job), list_results(fewer)
    report("  `results` of it, against 20,000", f"{peak:.0f} MB", f"{least:.0f} MB", peak / least, "<=", 1.2)
    report("  and its time for a row", f"{taken:.1f} s", f"{short:.2f} s", taken / short / 50, "<=", 1.2)
    taken, peak = list_results(job, "--sort", "-seconds")
    report("  and its memory with `--sort`", f"{taken:.1f} s", "", peak, "<=", 100, " MB")


def list_results(job: packhorse.Job, *options: str) -> tuple[float, float]:
    """The seconds that the command takes, and its peak memory."""
    began, peak = time.perf_counter(), 0.0
    with subprocess.Popen(
        [BIN / "packhorse", "results", str(job.id), "--csv", *options], stdout=subprocess.PIPE
    ) as process:
        assert process.stdout
        while len(process.stdout.read(2**16)) == 2**16:
            with suppress(IndexError):  # It has exited.
                peak = peak_memory_mb(process.pid)
    assert process.returncode == 0
    return time.perf_counter() - began, peak


def commands(cluster: packhorse.Cluster, rounds: int) -> None:
    for line, target in (("packhorse jobs", 6), ("packhorse run -- true", 7), ("job submit true", 4.5)):
        against_python(f"`{line}`", partial(seconds, partial(command, *line.split())), 10 * rounds, target)


def first_command(cluster: packhorse.Cluster, rounds: int) -> None:
    def in_a_new_home() -> float:
        with throw_away_home():
            return seconds(lambda: command("packhorse", "run", "--", "true"))

    against_python("The first command, in a new home", in_a_new_home, 3 * rounds, 40)


def against_python(title: str, measure: Callable[[], float], rounds: int, target: float) -> None:
    ours, python = interleaved(
        measure, lambda: time.sleep(0.02) or seconds(lambda: command("python", "-c", "pass")), rounds
    )
    report(title, f"{ours * 1000:.1f} ms", f"{python * 1000:.1f} ms", ours / python, "<=", target)


def idle(cluster: packhorse.Cluster, rounds: int) -> None:
    span = 31  # Long enough to hold a heartbeat.
    time.sleep(2)
    processes = daemons()

    def cpu() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = cpu()
    time.sleep(span)
    report("Idle head and node, share of a core", "", "", 100 * (cpu() - before) / span, "<=", 1, " %")


BENCHMARKS = {
    each.__name__: each
    for each in (
        sweep,
        sweep_as_xargs,
        study,
        ceiling,
        printing_sweep,
        different_tasks,
        task_graph,
        separate_jobs,
        jobs_together,
        arrays,
        latency,
        commands,
        first_command,
        idle,
        big_submit,
        big_array,
        big_sweep,
    )
}


@contextmanager
def throw_away_home() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="packhorse-bench-") as home, patch.dict(os.environ):
        os.environ["PACKHORSE_HOME"] = os.environ["PACKHORSE_SYSTEM_DIR"] = home
        os.environ.pop("CCP_SCHEDULER", None)
        try:
            yield
        finally:
            command("packhorse", "down")


@contextmanager
def throw_away_cluster() -> Iterator[packhorse.Cluster]:
    with throw_away_home():
        command("packhorse", "up", "--cores", str(SLOTS))
        with packhorse.Cluster() as cluster:
            finish(cluster.submit(TaskSpec([TRUE])))
            yield cluster


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    # Two slots on a larger machine must still mean two CPUs, for the baseline and for the head alike.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:SLOTS])
    print_heading()
    for name in arguments.names or BENCHMARKS:
        with throw_away_cluster() as cluster:
            BENCHMARKS[name](cluster, arguments.rounds)


if __name__ == "__main__":
    main()

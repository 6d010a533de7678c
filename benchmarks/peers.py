"""Runs `/bin/true` on two slots through Packhorse and through each peer, turn and turn about.

Each tool has a count of its own, so that a round takes seconds for all of them. Clusters are up before the clock
starts. It needs GNU parallel, the package hyperqueue, and for Slurm root and Debian's slurm-wlm.
Usage: peers.py [--rounds N] [--scale FACTOR] [NAME...]
"""

import argparse
import logging
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from hyperqueue_peer import private_hyperqueue
from run import (
    SLOTS,
    TRUE,
    command,
    finish,
    interleaved,
    jobs_rate,
    print_heading,
    report,
    seconds,
    tasks_rate,
    throw_away_cluster,
)
from slurm_peer import array_rate, private_slurm

import packhorse
from packhorse import JobSpec, Sweep, TaskSpec

Rate = Callable[[int], float]
"""Runs that many commands, and gives how many it ran in a second."""


class Contest:
    def __init__(self, cluster: packhorse.Cluster, rounds: int, scale: float) -> None:
        self.cluster, self.rounds, self._scale = cluster, rounds, scale

    def compare(self, title: str, ours: Rate, our_count: int, theirs: Rate, their_count: int) -> None:
        our_count, their_count = (max(2, int(count * self._scale)) for count in (our_count, their_count))
        our_rate, their_rate = interleaved(partial(ours, our_count), partial(theirs, their_count), self.rounds)
        report(title, f"{our_rate:,.0f}/s", f"{their_rate:,.1f}/s", our_rate / their_rate, ">=", 1)

    def sweep_rate(self, count: int) -> float:
        task, job = TaskSpec([TRUE, "{}"], sweep=Sweep(1, count)), JobSpec(env=dict(os.environ))
        return count / seconds(lambda: finish(self.cluster.submit(task, job=job), count))


def parallel(contest: Contest) -> None:
    def rate(count: int) -> float:
        lines = "".join(f"{index}\n" for index in range(count)).encode()
        words, variables = ["parallel", f"--jobs={SLOTS}", TRUE], os.environ | {"PARALLEL_HOME": home}
        return count / seconds(lambda: subprocess.run(words, input=lines, check=True, env=variables))

    with tempfile.TemporaryDirectory() as home:
        contest.compare("Sweep / GNU parallel", contest.sweep_rate, 10_000, rate, 2000)


def dask(contest: Contest) -> None:
    import distributed

    def rate(count: int) -> float:
        commands = [[TRUE, str(index)] for index in range(count)]
        return count / seconds(lambda: client.gather(client.map(subprocess.check_call, commands, pure=False)))

    workers = {"n_workers": SLOTS, "threads_per_worker": 1, "dashboard_address": None, "silence_logs": logging.ERROR}
    with distributed.LocalCluster(host="127.0.0.1", **workers) as cluster, distributed.Client(cluster) as client:
        contest.compare("Sweep / Dask", contest.sweep_rate, 10_000, rate, 2000)


def slurm(contest: Contest) -> None:
    def our_array_rate(count: int) -> float:
        words = "packhorse", "sbatch", "--wait", f"--array=1-{count}", "--output=/dev/null", f"--wrap={TRUE}"
        return count / seconds(lambda: command(*words))

    with tempfile.TemporaryDirectory(prefix="ph-bench-") as top, private_slurm(Path(top, "slurm"), 1, SLOTS):
        contest.compare("Sweep / Slurm's array", contest.sweep_rate, 10_000, array_rate, 200)
        contest.compare("Array / Slurm's array", our_array_rate, 200, array_rate, 200)


def hyperqueue_sweep(contest: Contest) -> None:
    """Its Python package has no arrays, so it gets a task for each index."""
    with private_hyperqueue() as run:
        contest.compare("Sweep / HyperQueue", contest.sweep_rate, 10_000, lambda count: count / run(1, count), 2000)


def hyperqueue_tasks(contest: Contest) -> None:
    with private_hyperqueue() as run:
        ours = partial(tasks_rate, contest.cluster)
        contest.compare("Different tasks / HyperQueue", ours, 2000, lambda count: count / run(1, count), 2000)


def hyperqueue_jobs(contest: Contest) -> None:
    with private_hyperqueue() as run:
        ours = partial(jobs_rate, contest.cluster)
        contest.compare("Separate jobs / HyperQueue", ours, 1000, lambda count: count / run(count, 1), 1000)


def hyperqueue_latency(contest: Contest) -> None:
    with private_hyperqueue() as run:
        ours, theirs = interleaved(
            lambda: time.sleep(0.05) or 1 / jobs_rate(contest.cluster, 1),
            lambda: time.sleep(0.05) or run(1, 1),
            10 * contest.rounds,
        )
    report("Submit to end / HyperQueue", f"{ours * 1000:.2f} ms", f"{theirs * 1000:.2f} ms", ours / theirs, "<=", 1)


PEERS = {
    each.__name__: each
    for each in (parallel, dask, slurm, hyperqueue_sweep, hyperqueue_tasks, hyperqueue_jobs, hyperqueue_latency)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(PEERS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every count of commands")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - PEERS.keys():
        parser.error(f"no such peer: {', '.join(unknown)}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:SLOTS])
    print_heading()
    for name in arguments.names or PEERS:
        with throw_away_cluster() as cluster:
            PEERS[name](Contest(cluster, arguments.rounds, arguments.scale))


if __name__ == "__main__":
    main()

"""Runs `/bin/true N` on two slots through Packhorse and through each peer, turn and turn about.

Each tool has a count of its own, so that a round takes seconds for all of them. Clusters are up before the clock
starts. It needs GNU parallel, and for Slurm root and Debian's slurm-wlm. Usage: peers.py [--rounds N] [NAME...]
"""

import argparse
import logging
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import distributed
from run import SLOTS, TRUE, finish, interleaved, print_heading, report, seconds, throw_away_cluster
from slurm_peer import array_rate, private_slurm

import packhorse
from packhorse import JobSpec, Sweep, TaskSpec

Rate = Callable[[], float]


def our_rate(cluster: packhorse.Cluster, count: int = 10_000) -> float:
    task, job = TaskSpec([TRUE, "{}"], sweep=Sweep(1, count)), JobSpec(env=dict(os.environ))
    return count / seconds(lambda: finish(cluster.submit(task, job=job), count))


@contextmanager
def parallel(count: int = 2000) -> Iterator[Rate]:
    lines = "".join(f"{index}\n" for index in range(count)).encode()
    with tempfile.TemporaryDirectory() as home:
        run = partial(subprocess.run, input=lines, check=True, env=os.environ | {"PARALLEL_HOME": home})
        yield lambda: count / seconds(lambda: run(["parallel", f"--jobs={SLOTS}", TRUE]))


@contextmanager
def dask(count: int = 2000) -> Iterator[Rate]:
    commands = [[TRUE, str(index)] for index in range(count)]
    workers = {"n_workers": SLOTS, "threads_per_worker": 1, "dashboard_address": None, "silence_logs": logging.ERROR}
    with distributed.LocalCluster(host="127.0.0.1", **workers) as cluster, distributed.Client(cluster) as client:
        yield lambda: count / seconds(lambda: client.gather(client.map(subprocess.check_call, commands, pure=False)))


@contextmanager
def slurm(count: int = 200) -> Iterator[Rate]:
    with tempfile.TemporaryDirectory(prefix="ph-bench-") as top, private_slurm(Path(top, "slurm"), 1, SLOTS):
        yield lambda: array_rate(count)


PEERS = {each.__name__: each for each in (parallel, dask, slurm)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(PEERS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - PEERS.keys():
        parser.error(f"no such peer: {', '.join(unknown)}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:SLOTS])
    print_heading()
    with throw_away_cluster() as cluster:
        for name in arguments.names or PEERS:
            with PEERS[name]() as their_rate:
                ours, theirs = interleaved(partial(our_rate, cluster), their_rate, arguments.rounds)
            report(f"Sweep / {name}", f"{ours:,.0f}/s", f"{theirs:,.1f}/s", ours / theirs, ">=", 1)


if __name__ == "__main__":
    main()

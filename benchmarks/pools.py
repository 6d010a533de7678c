"""Runs the same short commands through a pool and as a job array, on a private Slurm that is tuned for them.

Each starts from an idle Slurm, so the pool's time includes asking for its nodes and starting them. The array is the
shorter of the two, or it would take hours. It needs root and Debian's slurm-wlm.
Usage: pools.py [--steps N] [--array N]
"""

import argparse
import os
import socket
import tempfile
from pathlib import Path

from run import TRUE, command, finish, print_heading, report, seconds
from slurm_peer import array_rate, private_slurm

import packhorse
from packhorse import Sweep, TaskSpec

NODES, CPUS = 2, 4


def pool_rate(folder: Path, count: int) -> float:
    os.environ["PACKHORSE_HOME"] = os.environ["PACKHORSE_SYSTEM_DIR"] = str(folder)
    os.environ.pop("CCP_SCHEDULER", None)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        listen = f"--listen=127.0.0.1:{probe.getsockname()[1]}"
    try:
        size = f"--max-nodes={NODES}", f"--cores={CPUS}"
        command("packhorse", "pool", "add", "bench", "--time=10m", *size, listen, f"--folder={folder}/tickets")
        with packhorse.Cluster() as cluster:
            return count / seconds(lambda: finish(cluster.submit(TaskSpec([TRUE], sweep=Sweep(1, count))), count))
    finally:
        command("packhorse", "down")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="commands through the pool")
    parser.add_argument("--array", type=int, default=1000, help="commands in the job array")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="ph-bench-") as top, private_slurm(Path(top, "slurm"), NODES, CPUS):
        baseline, ours = array_rate(arguments.array), pool_rate(Path(top, "home"), arguments.steps)
    print_heading()
    report("Sweep through a pool / job array", f"{ours:,.0f}/s", f"{baseline:,.1f}/s", ours / baseline, ">=", 20)


if __name__ == "__main__":
    main()

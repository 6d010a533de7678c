"""Measures PostgreSQL beside SQLite, and how long a takeover lasts. Usage: failover.py [rate] [takeover]

It starts a PostgreSQL server of its own, which syncs every commit, on the same disk and cores as the heads.
"""

import os
import signal
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from run import TRUE, finish, print_heading, report, seconds
from scale import simulated_cluster

import packhorse
from packhorse import Sweep, TaskSpec
from packhorse.model.api import NewJob

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.heads import TwoHeads
from tests.support.postgres import Server

ROUNDS = 3


def rate(server: Server) -> None:
    count = 300_000

    def results_a_second(*options: str) -> float:
        with simulated_cluster(50, 0, *options), packhorse.Cluster() as cluster:
            return count / seconds(lambda: finish(cluster.submit(TaskSpec([TRUE], sweep=Sweep(1, count))), count))

    pairs = [(results_a_second("--database", server.new_database()), results_a_second()) for _ in range(ROUNDS)]
    ours, sqlite = map(median, zip(*pairs, strict=True))
    report("PostgreSQL: results, against SQLite", f"{ours:,.0f}/s", f"{sqlite:,.0f}/s", ours / sqlite, ">=", 0.8)


def takeover(server: Server) -> None:
    """From the signal until a job that was submitted after it has run, while a long sweep goes on. It needs root."""
    with closing(TwoHeads(server)) as site:
        site.set_up()
        client = site.remote()
        client.create_job(NewJob(tasks=[TaskSpec(["sleep", "0.05"], sweep=Sweep(1, 1_000_000))]))

        def outage(number: int) -> float:
            victim = site.settle()
            began = time.perf_counter()
            os.kill(site.pid(victim), number)
            urgent = NewJob(spec=packhorse.JobSpec(priority=4000), tasks=[TaskSpec([TRUE])])
            assert client.wait(client.create_job(urgent).job_id, 60).state == "Finished"
            taken = time.perf_counter() - began
            site.kill(victim)
            site.start(victim)
            return taken

        for name, number in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
            report(f"Takeover from a {name} head, worst of 5", "", "", max(map(outage, [number] * 5)), "<=", 10, " s")


if __name__ == "__main__":
    print_heading()
    with closing(Server(synced=True)) as postgresql:
        for part in sys.argv[1:] or ("rate", "takeover"):
            {"rate": rate, "takeover": takeover}[part](postgresql)

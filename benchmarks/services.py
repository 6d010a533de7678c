"""Measures trivial calls beside Dask distributed, turn and turn about, each with two single-threaded workers.

Dask gets a function that its workers import, no hashing of arguments (`pure=False`), no dashboard, and the better of
one `map` and several. Every call has a future of its own on both sides, and nothing is chunked by hand.
Usage: services.py [--calls N] [--rounds N]
"""

import argparse
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from operator import neg
from pathlib import Path
from statistics import median

import distributed
from run import SLOTS, print_heading, report, seconds, throw_away_cluster

import packhorse

ROUND_TRIPS = 100
DASK_PIECE = 1000


def rate(run: Callable[[range], Iterable[int]], count: int) -> float:
    began = time.perf_counter()
    total = sum(run(range(count)))
    elapsed = time.perf_counter() - began
    assert total == -sum(range(count))
    return count / elapsed


def round_trip(call: Callable[[int], int]) -> float:
    return median(seconds(lambda: call(1)) for _ in range(ROUND_TRIPS))


def settle(dask: distributed.Client) -> None:
    """Dask forgets results in the background, which must not take time from what is measured next."""
    while dask.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
        time.sleep(0.05)


def compare(
    title: str,
    many: Callable[[range], Iterable[int]],
    one: Callable[[int], int],
    dask: distributed.Client,
    options: argparse.Namespace,
) -> None:
    def dask_at_once(numbers: range) -> list[int]:
        return dask.gather(dask.map(neg, numbers, pure=False))

    def dask_in_pieces(numbers: range) -> list[int]:
        return dask.gather(dask.map(neg, numbers, pure=False, batch_size=DASK_PIECE))

    def measure(calls: int) -> tuple[float, ...]:
        figures = [rate(many, 10 * calls), round_trip(one)]
        for way in (dask_at_once, dask_in_pieces):
            figures.append(rate(way, calls))
            settle(dask)
        return *figures, round_trip(lambda number: dask.submit(neg, number, pure=False).result())

    measure(100)  # A warm-up for both.
    rounds = [measure(options.calls) for _ in range(options.rounds)]
    ours, our_trip, *dask_rates, dask_trip = map(median, zip(*rounds, strict=True))
    best = max(dask_rates)
    report(f"{title}, calls a second", f"{ours:,.0f}/s", f"{best:,.0f}/s", ours / best, ">=", 3)
    trips = f"{our_trip * 1000:.2f} ms", f"{dask_trip * 1000:.2f} ms"
    report(f"{title}, round trip", *trips, our_trip / dask_trip, "<=", 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=3000, help="in each of Dask's runs; ours have ten times as many")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:SLOTS])
    workers = {"n_workers": SLOTS, "threads_per_worker": 1, "dashboard_address": None, "silence_logs": logging.ERROR}
    with (
        tempfile.TemporaryDirectory() as folder,
        throw_away_cluster(),
        distributed.LocalCluster(host="127.0.0.1", **workers) as dask_cluster,
        distributed.Client(dask_cluster) as dask,
    ):
        Path(folder, "neg.toml").write_text('Service = "operator:neg"')
        job = packhorse.JobSpec(
            resources=packhorse.Resources(SLOTS, SLOTS), env={"CCP_SERVICEREGISTRATION_PATH": folder}
        )
        print_heading()
        with packhorse.Session("neg", job=job) as session:
            compare(
                "Session",
                lambda numbers: (future.result() for _, future in session.as_completed(numbers)),
                lambda number: session.submit(number).result(),
                dask,
                options,
            )
        with packhorse.Executor(job=job) as executor:
            compare(
                "Executor",
                lambda numbers: executor.map(neg, numbers),
                lambda number: executor.submit(neg, number).result(),
                dask,
                options,
            )


if __name__ == "__main__":
    main()

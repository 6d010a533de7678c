"""A progress bar on one line of text, which a terminal and a notebook both redraw at a carriage return."""

import math
import sys
import time

from packhorse.client.calls import Client
from packhorse.model.api import JobInfo

_WIDTH, _POLL_SECONDS = 24, 0.5


def wait_showing(client: Client, job_id: int, timeout: float | None) -> JobInfo:
    """Like `Client.wait`."""
    deadline, shown = time.monotonic() + (math.inf if timeout is None else timeout), ""
    try:
        job = client.job(job_id)
        while True:
            if (line := _line(job).ljust(len(shown))) != shown:
                print(f"\r{(shown := line)}", end="", file=sys.stderr, flush=True)
            if job.state.ended or (left := deadline - time.monotonic()) <= 0:
                return job
            job = client.job(job_id, min(_POLL_SECONDS, left))
    finally:
        if shown:
            print(file=sys.stderr)


def _line(job: JobInfo) -> str:
    counts = job.counts
    bar = ("#" * (_WIDTH * counts.ended // max(counts.total, 1))).ljust(_WIDTH, ".")
    notes = [f"{count:,} {state}" for state in ("running", "failed", "canceled") if (count := getattr(counts, state))]
    return ", ".join([f"Job {job.id} [{bar}] {counts.ended:,}/{counts.total:,} {job.state}", *notes])

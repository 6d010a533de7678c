"""Settles the run time of a job that is about to start, if it has a deadline or can do with less."""

import math

from msgspec.structs import replace

from packhorse.model.spec.grammar import show_number
from packhorse.scheduler.admission import reservations
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.placement.backfill import BackfillReservations
from packhorse.scheduler.state import Job


def shorten(cluster: Cluster, job: Job, reserved: BackfillReservations) -> None:
    spec = job.spec
    available = spec.deadline.timestamp() - cluster.wall if spec.deadline else math.inf
    if spec.min_runtime:
        available = min(available, reserved.seconds_left(job), reservations.seconds_left(cluster, job))
    if available < (spec.runtime or math.inf):
        least = job.least_runtime or 1
        runtime = max(math.floor(available), least)
        # With a least run time, it can be requeued although less is then left until its deadline.
        job.spec = replace(spec, runtime=runtime, min_runtime=least)
        cluster.changes.defined_jobs[job.id] = job
        cluster.note(job, f"Run time set to {show_number(runtime)} s")

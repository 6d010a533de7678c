"""What follows for a job from the parents that it still waits for: a choice is met, a delay ends, or all hope does."""

from packhorse.scheduler.cluster import Alarm, Cluster
from packhorse.scheduler.execution import mail
from packhorse.scheduler.execution.waits import dependencies
from packhorse.scheduler.state import Job

_WALL_CLOCK_SECONDS = 60


def review(cluster: Cluster, job: Job) -> None:
    """After any change to a job that waits for parents."""
    delay_is_over = job.not_before is not None and job.not_before <= cluster.wall
    if job.spec.any_parent and (delay_is_over or _has_met_one(job)):
        dependencies.await_parents(cluster, job, [])
        dependencies.await_arrays(cluster, job, [])
        delay_is_over = True
    if delay_is_over:
        job.not_before = None
        cluster.timers.cancel((Alarm.DELAY, job.id))
        cluster.save_job(job)
    elif job.not_before is not None:
        cluster.timers.set((Alarm.DELAY, job.id), cluster.now + min(job.not_before - cluster.wall, _WALL_CLOCK_SECONDS))
    if job.spec.minds_hopeless_parents and job.stranded != dependencies.is_hopeless(cluster, job):
        job.stranded = not job.stranded
        cluster.save_job(job)
        if job.stranded:
            mail.tell_of_invalid_dependency(cluster, job)


def _has_met_one(job: Job) -> bool:
    spec = job.spec
    met = {*spec.parent_jobs, *spec.parent_arrays}.difference(job.awaited_jobs, job.awaited_arrays)
    return not met <= spec.parent_delays.keys()

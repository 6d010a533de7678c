"""Ends the work of an `srun` or `salloc` that has vanished. As for nodes, silence is counted in heartbeat checks."""

from packhorse.model.api import Allocation
from packhorse.model.reasons import EndCause
from packhorse.model.spec.states import JobState
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.execution import lifecycle, slurm_env, steps
from packhorse.scheduler.handlers import step_requests
from packhorse.scheduler.state import Job

_LONGEST_PAUSE_SECONDS = 30


def stay(cluster: Cluster, job_id: int, step_number: int | None) -> Allocation:
    job = cluster.jobs.get(job_id)
    if step_number is not None:
        step_requests.find(cluster, job_id, str(step_number)).silent_seconds = 0
    elif job:
        job.silent_seconds = 0
    lease = job and step_requests.sole_lease(job)
    pause = min(cluster.settings.inactive_limit / 4 or _LONGEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
    return Allocation(slurm_env.of_allocation(cluster, lease) if lease else {}, pause)


def check(cluster: Cluster) -> None:
    cluster.attended = {job_id: None for job_id in cluster.attended if job_id in cluster.jobs}
    if cluster.settings.inactive_limit:
        for job_id in cluster.attended:
            if not (job := cluster.jobs[job_id]).suspended:  # The `srun` in its script is frozen too.
                _count_silence(cluster, job)


def _count_silence(cluster: Cluster, job: Job) -> None:
    limit, interval = cluster.settings.inactive_limit, cluster.settings.heartbeat_interval
    for step in [step for lease in job.leases.values() for step in lease.live_steps.values() if step.attached]:
        if step.silent_seconds >= limit and not step.stop_request:
            cluster.note(job, f"Step {step.id} is canceled, as its client has been silent for InactiveLimit")
            steps.stop(cluster, step, force=False)
        step.silent_seconds += interval
    if job.submitted and any(task.spec.allocation_only and not task.state.ended for task in job.tasks):
        if job.silent_seconds >= limit:
            message = "Its client has been silent for longer than InactiveLimit."
            lifecycle.end(cluster, job, JobState.CANCELED, EndCause.CLIENT_GONE, message)
        job.silent_seconds += interval

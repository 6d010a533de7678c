"""Checks a job as its submission would, and changes nothing."""

from msgspec.structs import replace

from packhorse.model.api.summaries import Trial
from packhorse.model.records import Changes
from packhorse.model.spec.states import JobState
from packhorse.scheduler import events
from packhorse.scheduler.admission import splitting, submission
from packhorse.scheduler.cluster import Agenda, Cluster
from packhorse.scheduler.execution import tasks
from packhorse.scheduler.execution.waits import dependencies
from packhorse.scheduler.handlers import job_requests
from packhorse.scheduler.placement import estimates, needs
from packhorse.scheduler.state import Job, weight_of


def scratch_copy(cluster: Cluster) -> Cluster:
    """One in which drafts can be made and validated. What that writes is thrown away with it."""
    return replace(cluster, changes=Changes(), agenda=Agenda(), attended={})


def draft(scratch: Cluster, event: events.CreateJob) -> Job:
    """The job as it would come to validation. It joins no cluster."""
    spec, stated, task_specs = job_requests.checked(scratch, event)
    job = Job(
        id=scratch.last_job_id + 1,
        owner=event.user,
        run_as=event.request.run_as or event.user,
        spec=spec,
        stated=stated,
        state=JobState.SUBMITTED,
        create_time=scratch.wall,
        awaited_jobs=dependencies.unmet(scratch, spec, spec.parent_jobs),
        awaited_arrays=dependencies.unmet_arrays(scratch, spec, spec.parent_arrays),
    )
    for task in task_specs:
        tasks.create(scratch, job, task)
    return job


def try_job(cluster: Cluster, event: events.CreateJob) -> Trial:
    request, scratch = event.request, scratch_copy(cluster)
    job = draft(scratch, event)
    count = sum(map(len, splitting.indices_of(request.array))) if request.array else 1
    job_requests.check_admission(cluster, event.user, weight_of(count))
    submission.check(scratch, job)
    if request.hold:
        return Trial(job.id, None)
    job.state = JobState.QUEUED
    start = estimates.start_of_last(cluster, job, needs.of(cluster, job))
    return Trial(job.id, start and replace(start, time=max(start.time, job.spec.hold_until or start.time)))

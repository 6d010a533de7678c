"""Checks a job as its submission would, and changes nothing."""

from msgspec.structs import replace

from packhorse.model.api.summaries import Trial
from packhorse.model.spec.specs import unit_of
from packhorse.scheduler import events
from packhorse.scheduler.admission import templates, validation
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.handlers import job_requests
from packhorse.scheduler.placement import estimates, needs
from packhorse.scheduler.resources import feasibility
from packhorse.scheduler.state import Job


def try_job(cluster: Cluster, event: events.CreateJob) -> Trial:
    spec, _, tasks = job_requests.checked(cluster, event)
    run_as = event.request.run_as or event.user
    job = Job(id=cluster.last_job_id + 1, owner=event.user, run_as=run_as, spec=spec, create_time=cluster.wall)
    job.unit = unit_of(spec, tasks)
    templates.check_draft(cluster, spec, tasks)
    validation.check_nodes_exist(cluster, spec.requested_nodes, "requested_nodes")
    validation.check_resources(cluster, job, spec, job.unit, tasks)
    if event.request.hold or spec.parent_jobs or spec.parent_arrays or not tasks:
        return Trial(job.id, None)
    wanted = (feasibility.need_for(spec, tasks[0], each, job.unit, 1) for each in needs.selectors(cluster, job))
    start = estimates.start_of_last(cluster, job, tuple(wanted))
    return Trial(job.id, start and replace(start, time=max(start.time, spec.hold_until or start.time)))

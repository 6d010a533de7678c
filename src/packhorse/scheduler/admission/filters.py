"""The scheduler's half of the filters: when to ask one, and what an activation filter's answer means.

A filter request is an effect that is not stored. After a restart, the state that called for it calls for it again.
"""

from datetime import UTC, datetime
from enum import IntEnum

from msgspec.structs import replace

from packhorse.model.reasons import EndCause
from packhorse.model.spec.states import JobState, JobType
from packhorse.scheduler import events
from packhorse.scheduler.cluster import Alarm, Cluster
from packhorse.scheduler.events import Filter, FilterRequest
from packhorse.scheduler.execution import clock, leases, lifecycle
from packhorse.scheduler.resources import allocator
from packhorse.scheduler.state import Job

RETRY_SECONDS = 5
"""How long after "not now" the filter is asked again."""


class Activation(IntEnum):
    START = 0
    BLOCK_QUEUE = 1
    KEEP_RESOURCES = 2
    HOLD = 3
    FAIL = 4


def programs(cluster: Cluster, job: Job, kind: Filter) -> tuple[str, ...]:
    """In the order in which they run."""
    rules, settings = cluster.rules.get(job.spec.template.lower()), cluster.settings
    if rules is None or job.spec.type is not JobType.BATCH:  # A job that has ended may have outlived its template.
        return ()
    if kind is Filter.SUBMISSION:
        first, last = rules.submission_filters, settings.submission_filter
    else:
        first, last = rules.activation_filters, settings.activation_filter
    return (*first, last) if last else first


def ask(cluster: Cluster, job: Job, kind: Filter, arguments: tuple[str, ...] = ()) -> bool:
    """False if there is no filter to ask."""
    if not (found := programs(cluster, job, kind)):
        return False
    settings = cluster.settings
    seconds = settings.submission_filter_timeout if kind is Filter.SUBMISSION else settings.activation_filter_timeout
    job.filter = replace(job.filter, request=cluster.new_id())
    cluster.effects.filter_requests.append(FilterRequest(job.filter.request, job.id, kind, found, arguments, seconds))
    return True


def ask_activation(cluster: Cluster, job: Job, units: int, index: int) -> bool:
    """Whether a job may start on what it has been given, or grow by `units`. It keeps what it has meanwhile."""
    arguments = str(cluster.passes.count), str(index), str(job.backfilled).lower(), str(units)
    if asked := ask(cluster, job, Filter.ACTIVATION, arguments):
        job.filter = replace(job.filter, asked_units=units)
    return asked


def forget_request(job: Job) -> None:
    job.filter = replace(job.filter, request="")


def forget_approval(job: Job) -> None:
    job.filter = replace(job.filter, approved_units=0)


def start_over(cluster: Cluster, job: Job) -> None:
    """Have the activation filter asked again about a queued job, as it now is."""
    if job.state is JobState.QUEUED:
        withdraw(cluster, job)
        forget_request(job)


def is_undecided(cluster: Cluster, job: Job) -> bool:
    return bool(job.filter.request) or (Alarm.FILTER, job.id) in cluster.timers


def take_activation(cluster: Cluster, job: Job, answer: events.FilterResult) -> None:
    code, running = answer.exit_code, job.state is JobState.RUNNING
    blocks_queue, refused = code == Activation.BLOCK_QUEUE and not running, code != Activation.START
    remark = answer.message if refused else ""
    job.filter = replace(job.filter, blocks_queue=blocks_queue, refused=refused, remark=remark)
    if code == Activation.START and running:
        job.filter = replace(job.filter, approved_units=job.held + job.filter.asked_units)
    elif code == Activation.START:
        if job.held:  # Or its nodes were lost meanwhile.
            lifecycle.start(cluster, job)
    elif code == Activation.FAIL and not running:
        message = f"The activation filter failed it. {answer.message}"
        lifecycle.end(cluster, job, JobState.FAILED, EndCause.REFUSAL, message)
    elif code == Activation.HOLD and not running:
        withdraw(cluster, job)
        if (Alarm.HOLD, job.id) not in cluster.timers:  # The filter may have set HoldUntil itself.
            until = datetime.fromtimestamp(cluster.wall + cluster.settings.hold_duration, UTC)
            job.spec = replace(job.spec, hold_until=until)
            cluster.changes.defined_jobs[job.id] = job
            clock.set_alarms(cluster, job)
        cluster.note(job, "Held by the activation filter")
    else:
        if code != Activation.KEEP_RESOURCES:
            withdraw(cluster, job)
        cluster.timers.set((Alarm.FILTER, job.id), cluster.now + RETRY_SECONDS)


def withdraw(cluster: Cluster, job: Job) -> None:
    """Take back what a job was given before its start. Nothing has touched those nodes."""
    if job.state is JobState.QUEUED and job.allocations:
        for lease in list(job.leases.values()):
            leases.stop(cluster, lease, None)
        for allocation in list(job.allocations.values()):
            allocator.drop(cluster, job, allocation)
        job.chosen_group, job.backfilled, job.footprint.allotted = None, False, {}
        cluster.save_job(job)

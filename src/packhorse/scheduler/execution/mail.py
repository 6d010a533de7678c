"""Decides which mails are due, and what they say. The head sends them."""

from datetime import UTC, datetime

from packhorse.model.reasons import EndCause
from packhorse.model.records import Notice
from packhorse.model.spec.mail import is_address
from packhorse.model.spec.settings import Settings
from packhorse.model.spec.states import JobState, Occasion
from packhorse.model.text import only_printable
from packhorse.scheduler import events
from packhorse.scheduler.cluster import Alarm, Cluster
from packhorse.scheduler.state import Job

_PERCENTAGES = {Occasion.TIME_LIMIT_50: 50, Occasion.TIME_LIMIT_80: 80, Occasion.TIME_LIMIT_90: 90}


def tell_of_start(cluster: Cluster, job: Job) -> None:
    """An array speaks through its first job."""
    if job.spec.notify_on_start and (_speaks_alone(job) or (job.element and job.element.index == job.element.first)):
        nodes = f"Nodes: {', '.join(list(job.allocations)[:100])}"
        _post(cluster, job, "has started", [nodes], for_array=not _speaks_alone(job))


def tell_of_end(cluster: Cluster, job: Job) -> None:
    """An array speaks through the job that ends last."""
    spec = job.spec
    if not (spec.notify_on_completion or spec.notify_on) or job.submit_time is None:
        return
    timed_out = job.end_cause is EndCause.TIME_LIMIT and Occasion.TIME_LIMIT in spec.notify_on
    failed = job.state is JobState.FAILED or (job.state is JobState.CANCELED and job.end_cause is not EndCause.REQUEST)
    on_failure = Occasion.FAILURE in spec.notify_on
    if timed_out or (_speaks_alone(job) and (spec.notify_on_completion or (on_failure and failed))):
        news = "has reached its time limit" if timed_out else f"is {job.state}"
        _post(cluster, job, news, ["", job.error_message] if job.error_message else [])
    if job.array and not job.array.live and not _speaks_alone(job):
        if spec.notify_on_completion:
            _post(cluster, job, "has ended", [], for_array=True)
        elif on_failure and job.array.unsuccessful:
            _post(cluster, job, "has ended, and not all of it finished", [], for_array=True)


def tell_of_requeue(cluster: Cluster, job: Job) -> None:
    if Occasion.REQUEUE in job.spec.notify_on and _speaks_alone(job):
        _post(cluster, job, "was requeued", [])


def tell_of_invalid_dependency(cluster: Cluster, job: Job) -> None:
    if Occasion.INVALID_DEPENDENCY in job.spec.notify_on:
        _post(cluster, job, "has a dependency that can never be met", [], for_array=not _speaks_alone(job))


def set_reminder(cluster: Cluster, job: Job) -> None:
    """For a job whose run time is passing."""
    if (due := min(_reminders(job).values(), default=None)) is not None:
        cluster.timers.set((Alarm.MAIL, job.id), due)


def remind(cluster: Cluster, job: Job) -> None:
    """Of several reminders that fell due while the head was away, only the last is sent."""
    reached = [percent for percent, due in _reminders(job).items() if due <= cluster.now]
    if reached and not job.ending:
        job.mailed_percent = max(reached)
        cluster.save_job(job)
        _post(cluster, job, f"has used {job.mailed_percent}% of its run time", [])
        set_reminder(cluster, job)


def warnings(settings: Settings, event: events.Event) -> list[str]:
    """For a request that asks for mail which will not come."""
    if isinstance(event, events.CreateJobs):
        singles = (events.CreateJob(event.user, request) for request in event.requests)
        return list(dict.fromkeys(text for single in singles for text in warnings(settings, single)))
    if isinstance(event, events.CreateJob):
        spec = event.request.spec
        wanted, address = bool(spec.notify_on_start or spec.notify_on_completion or spec.notify_on), spec.email_address
    elif isinstance(event, events.ModifyJob):
        asked = event.change.spec
        wanted = bool(asked.get("notify_on_start") or asked.get("notify_on_completion") or asked.get("notify_on"))
        address = asked.get("email_address", "")
    else:
        return []
    if wanted and not settings.sends_mail:
        return ["No mail will be sent until an administrator sets EmailNotificationEnabled and EmailSmtpServer."]
    if address and not is_address(address.strip()):
        return [f"No mail will be sent, because {address[:100]!a} is not one mail address."]
    return []


def _speaks_alone(job: Job) -> bool:
    return job.element is None or Occasion.EACH_ELEMENT in job.spec.notify_on


def _reminders(job: Job) -> dict[int, float]:
    """When each percentage that is still to be told is reached."""
    asked = (percent for occasion, percent in _PERCENTAGES.items() if occasion in job.spec.notify_on)
    seconds = job.spec.runtime or 0
    return {percent: job.started_at + seconds * percent / 100 for percent in asked if percent > job.mailed_percent}


def _title(job: Job, for_array: bool) -> str:
    if job.element is None:
        return f"Job {job.id}"
    if for_array:
        return f"Array {job.element.array_id}"
    if job.size > 1:
        return f"A part of array {job.element.array_id} with {job.size:,} jobs"
    return f"Job {job.element.array_id}_{job.element.index}"


def _post(cluster: Cluster, job: Job, news: str, details: list[str], *, for_array: bool = False) -> None:
    if not cluster.settings.sends_mail:
        return
    address = job.spec.email_address.strip() or job.owner
    if not is_address(address):
        cluster.note(job, f"No mail was sent, because {address[:100]!a} is not one mail address")
        return
    name = only_printable(job.spec.name[:100], " ")
    title = _title(job, for_array)
    subject = f"{title} ({name}) {news}" if name else f"{title} {news}"
    times = {"Submitted": job.submit_time, "Started": job.start_time, "Ended": job.end_time}
    if for_array:  # One job's start is not that of the array.
        times = {"Submitted": job.submit_time, "Ended" if job.end_time else "Started": cluster.wall}
    shown = (f"{label}: {datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC" for label, at in times.items() if at)
    text = "\n".join([f"{subject}.", "", f"Owner: {job.owner}", *shown, *details])
    cluster.changes.notices.append(Notice(job.id, cluster.wall, address, subject, text))

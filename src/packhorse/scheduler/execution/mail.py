"""Decides which mails are due, and what they say. The head sends them."""

from datetime import UTC, datetime

from packhorse.model.records import Notice
from packhorse.model.spec.mail import is_address
from packhorse.model.spec.settings import Settings
from packhorse.model.text import only_printable
from packhorse.scheduler import events
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.state import Job


def tell_of_start(cluster: Cluster, job: Job) -> None:
    """An array speaks through its first job."""
    if job.spec.notify_on_start and (job.element is None or job.element.index == job.element.first):
        _post(cluster, job, "has started", [f"Nodes: {', '.join(list(job.allocations)[:100])}"])


def tell_of_end(cluster: Cluster, job: Job) -> None:
    """An array speaks through the job that ends last."""
    if not job.spec.notify_on_completion or job.submit_time is None:
        return
    if job.array is None:
        _post(cluster, job, f"is {job.state}", ["", job.error_message] if job.error_message else [])
    elif not job.array.live:
        _post(cluster, job, "has ended", [])


def warnings(settings: Settings, event: events.Event) -> list[str]:
    """For a request that asks for mail which will not come."""
    if isinstance(event, events.CreateJobs):
        singles = (events.CreateJob(event.user, request) for request in event.requests)
        return list(dict.fromkeys(text for single in singles for text in warnings(settings, single)))
    if isinstance(event, events.CreateJob):
        spec = event.request.spec
        wanted, address = spec.notify_on_start or spec.notify_on_completion, spec.email_address
    elif isinstance(event, events.ModifyJob):
        asked = event.change.spec
        wanted = bool(asked.get("notify_on_start") or asked.get("notify_on_completion"))
        address = asked.get("email_address", "")
    else:
        return []
    if wanted and not settings.sends_mail:
        return ["No mail will be sent until an administrator sets EmailNotificationEnabled and EmailSmtpServer."]
    if address and not is_address(address.strip()):
        return [f"No mail will be sent, because {address[:100]!a} is not one mail address."]
    return []


def _post(cluster: Cluster, job: Job, news: str, details: list[str]) -> None:
    if not cluster.settings.sends_mail:
        return
    address = job.spec.email_address.strip() or job.owner
    if not is_address(address):
        cluster.note(job, f"No mail was sent, because {address[:100]!a} is not one mail address")
        return
    name = only_printable(job.spec.name[:100], " ")
    title = f"Array {job.element.array_id}" if job.element else f"Job {job.id}"
    subject = f"{title} ({name}) {news}" if name else f"{title} {news}"
    times = {"Submitted": job.submit_time, "Started": job.start_time, "Ended": job.end_time}
    if job.element:  # One job's start is not that of the array.
        times = {"Submitted": job.submit_time, "Ended" if job.end_time else "Started": cluster.wall}
    shown = (f"{label}: {datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC" for label, at in times.items() if at)
    text = "\n".join([f"{subject}.", "", f"Owner: {job.owner}", *shown, *details])
    cluster.changes.notices.append(Notice(job.id, cluster.wall, address, subject, text))

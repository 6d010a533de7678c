"""A Singleton job waits until the earlier jobs with its owner and name have ended."""

from bisect import bisect_left, insort

from packhorse.scheduler.cluster import Cluster, Namesakes
from packhorse.scheduler.state import Job


def index(cluster: Cluster, job: Job) -> None:
    """After any change to the job. A cluster that has seen no singleton keeps no index."""
    if cluster.waits.namesakes is not None:
        _enter(cluster, cluster.waits.namesakes, job)
    elif job.spec.singleton:
        cluster.waits.namesakes = Namesakes()
        for each in cluster.jobs.values():
            _enter(cluster, cluster.waits.namesakes, each)


def awaited(cluster: Cluster, job: Job) -> int | None:
    """The earliest namesake, unless that is the job itself or belongs to its array."""
    namesakes = cluster.waits.namesakes
    line = namesakes.lines.get((job.owner, job.spec.name)) if namesakes else None
    return line[0][1] if line and line[0][0] < _place(job)[0] else None


def _enter(cluster: Cluster, namesakes: Namesakes, job: Job) -> None:
    name = (job.owner, job.spec.name) if job.submit_time is not None and not job.state.ended else None
    before = namesakes.names.get(job.id)
    if name == before:
        return
    if before:
        _leave(cluster, namesakes, job)
    if name:
        namesakes.names[job.id] = name
        insort(namesakes.lines.setdefault(name, []), _place(job))


def _leave(cluster: Cluster, namesakes: Namesakes, job: Job) -> None:
    name, place = namesakes.names.pop(job.id), _place(job)
    line = namesakes.lines[name]
    del line[bisect_left(line, place)]
    if not line:
        del namesakes.lines[name]
    elif line[0][0] > place[0]:
        for _, job_id in line[: bisect_left(line, (line[0][0] + 1,))]:
            if cluster.jobs[job_id].spec.singleton:
                cluster.touch(cluster.jobs[job_id])


def _place(job: Job) -> tuple[int, int]:
    return job.element.array_id if job.element else job.id, job.id

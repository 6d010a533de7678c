"""A Singleton job waits for the jobs with its owner and name that were submitted before it, and for any that runs."""

from bisect import bisect_left, insort

from packhorse.model.spec.states import JobState
from packhorse.scheduler.cluster import Cluster, Namesakes, Standing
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
    """The first namesake in line, unless that is the job itself or belongs to its array."""
    namesakes = cluster.waits.namesakes
    line = namesakes.lines.get((job.owner, job.spec.name)) if namesakes else None
    return line[0].job_id if line and line[0].family != _family(job) else None


def _enter(cluster: Cluster, namesakes: Namesakes, job: Job) -> None:
    before, entry = namesakes.entries.get(job.id), None
    if job.submit_time is not None and not job.state.ended:
        waits = job.state in (JobState.EXTERNAL_VALIDATION, JobState.QUEUED)
        entry = (job.owner, job.spec.name), Standing(waits, _family(job), job.id)
    if entry == before:
        return
    names = (each[0] for each in (before, entry) if each)
    fronts = {name: namesakes.lines[name][0].family for name in names if name in namesakes.lines}
    if before:
        line = namesakes.lines[before[0]]
        del line[bisect_left(line, before[1])], namesakes.entries[job.id]
    if entry:
        namesakes.entries[job.id] = entry
        insort(namesakes.lines.setdefault(entry[0], []), entry[1])
    for name, family in fronts.items():
        if not (line := namesakes.lines[name]):
            del namesakes.lines[name]
        elif line[0].family != family:
            _wake(cluster, line)


def _wake(cluster: Cluster, line: list[Standing]) -> None:
    """The singletons of the family that has come to the front."""
    family = line[0].family
    for each in line[bisect_left(line, (True, family)) : bisect_left(line, (True, family + 1))]:
        if cluster.jobs[each.job_id].spec.singleton:
            cluster.touch(cluster.jobs[each.job_id])


def _family(job: Job) -> int:
    return job.element.array_id if job.element else job.id

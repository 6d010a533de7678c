"""Turns `--dependency` into parent jobs and their conditions, and back."""

from packhorse.client.calls import Client
from packhorse.model import api
from packhorse.model.api import JobInfo
from packhorse.model.states import Condition, JobState
from packhorse.slurm import ids
from packhorse.slurm.options import Failure, unsupported

UNFINISHED = [state for state in JobState if not state.ended]

# From the weakest. Each of the last two implies the first two, and excludes the other.
_CONDITIONS = {
    "after": Condition.STARTED,
    "afterany": Condition.ENDED,
    "afterok": Condition.FINISHED,
    "afternotok": Condition.UNSUCCESSFUL,
}


def resolve(client: Client, text: str, job_name: str) -> dict[int, Condition]:
    if "?" in text:
        raise unsupported("A choice of dependencies with `?`")
    parents: dict[int, Condition] = {}
    for item in filter(None, text.split(",")):
        jobs, condition = _resolve_one(client, item.strip(), job_name)
        for job in jobs:
            both = {condition, parents.get(job.id, condition)}
            if both == {Condition.FINISHED, Condition.UNSUCCESSFUL}:
                raise Failure(f"Job dependency problem: job {job.id} cannot both succeed and fail")
            parents[job.id] = max(both, key=list(_CONDITIONS.values()).index)
    return parents


def show(job: JobInfo) -> str:
    kinds = {condition: kind for kind, condition in _CONDITIONS.items()}
    conditions = job.spec.parent_conditions
    return ",".join(f"{kinds[conditions.get(id_, Condition.FINISHED)]}:{id_}(unfulfilled)" for id_ in job.awaited_jobs)


def _resolve_one(client: Client, item: str, job_name: str) -> tuple[list[JobInfo], Condition]:
    kind, *names = f"afterany:{item}".split(":") if item[:1].isdigit() else item.lower().split(":")
    if kind == "singleton" and not names:
        namesakes = client.jobs(api.JobFilter(mine=True, name=job_name, state=UNFINISHED))
        return [job for job in namesakes if job.spec.name == job_name], Condition.ENDED
    if kind in ("aftercorr", "afterburstbuffer", "expand"):
        raise unsupported(f"The dependency {kind}")
    if "+" in item:
        raise unsupported("A delay in a dependency")
    if kind not in _CONDITIONS or not names:
        raise Failure(f"Job dependency problem: {item!r} is not TYPE:ID[:ID...] or singleton")
    jobs = []
    for name in names:
        if not (found := ids.find(client, name)):
            raise Failure(f"Job dependency problem: there is no job {name}")
        jobs += found
    return jobs, _CONDITIONS[kind]

"""Turns `--dependency` into parent jobs and their conditions, and back."""

from packhorse.client.calls import Client
from packhorse.model import api
from packhorse.model.api import JobInfo
from packhorse.model.spec.states import Condition, JobState
from packhorse.slurm import ids
from packhorse.slurm.options import Failure, unsupported

UNFINISHED = [state for state in JobState if not state.ended]

_CONDITIONS = {
    "after": Condition.STARTED,
    "afterany": Condition.ENDED,
    "afterok": Condition.FINISHED,
    "afternotok": Condition.UNSUCCESSFUL,
}
# From the weakest. The last two exclude each other.
_STRENGTHS = (
    Condition.STARTED,
    Condition.ENDED,
    Condition.ANY_UNSUCCESSFUL,
    Condition.FINISHED,
    Condition.UNSUCCESSFUL,
)


def resolve(client: Client, text: str, job_name: str) -> dict[int, Condition]:
    if "?" in text:
        raise unsupported("A choice of dependencies with `?`")
    wishes = [wish for item in text.split(",") if item for wish in _resolve_one(client, item.strip(), job_name)]
    parents: dict[int, Condition] = {}
    for jobs, condition in wishes:
        for job in jobs:
            both = {condition, parents.get(job.id, condition)}
            if both == {Condition.FINISHED, Condition.UNSUCCESSFUL}:
                raise Failure(f"Job dependency problem: job {job.id} cannot both succeed and fail")
            parents[job.id] = max(both, key=_STRENGTHS.index)
    for jobs, condition in wishes:
        if condition is Condition.ANY_UNSUCCESSFUL:
            left = {parents[job.id] for job in jobs}
            if left == {Condition.FINISHED}:
                raise Failure(f"Job dependency problem: job {jobs[-1].id} cannot both succeed and fail")
            if Condition.UNSUCCESSFUL in left:  # That element's failure is all that the array needs.
                parents |= {job.id: Condition.ENDED for job in jobs if parents[job.id] is condition}
    return parents


def show(job: JobInfo) -> str:
    kinds = {condition: kind for kind, condition in _CONDITIONS.items()} | {Condition.ANY_UNSUCCESSFUL: "afternotok"}
    conditions = job.spec.parent_conditions
    return ",".join(f"{kinds[conditions.get(id_, Condition.FINISHED)]}:{id_}(unfulfilled)" for id_ in job.awaited_jobs)


def _resolve_one(client: Client, item: str, job_name: str) -> list[tuple[list[JobInfo], Condition]]:
    kind, *names = f"afterany:{item}".split(":") if item[:1].isdigit() else item.lower().split(":")
    if kind == "singleton" and not names:
        namesakes = client.jobs(api.JobFilter(mine=True, name=job_name, state=UNFINISHED))
        return [([job for job in namesakes if job.spec.name == job_name], Condition.ENDED)]
    if kind in ("aftercorr", "afterburstbuffer", "expand"):
        raise unsupported(f"The dependency {kind}")
    if "+" in item:
        raise unsupported("A delay in a dependency")
    if kind not in _CONDITIONS or not names:
        raise Failure(f"Job dependency problem: {item!r} is not TYPE:ID[:ID...] or singleton")
    wishes = []
    for name in names:
        if not (found := ids.find(client, name)):
            raise Failure(f"Job dependency problem: there is no job {name}")
        any_will_do = kind == "afternotok" and ids.is_whole_array(name, found)
        wishes.append((found, Condition.ANY_UNSUCCESSFUL if any_will_do else _CONDITIONS[kind]))
    return wishes

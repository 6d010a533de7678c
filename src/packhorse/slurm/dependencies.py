"""Turns `--dependency` into parent jobs and their conditions, and back."""

from typing import Any

from packhorse.client.calls import Client
from packhorse.model.api import JobInfo
from packhorse.model.reasons import PendingCode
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


def resolve(client: Client, text: str) -> dict[str, Any]:
    """The fields of a JobSpec."""
    if "?" in text:
        raise unsupported("A choice of dependencies with `?`")
    items = [item.strip().lower() for item in text.split(",") if item]
    wishes = [wish for item in items if item != "singleton" for wish in _resolve_one(client, item)]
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
    conditions = {job: each for job, each in parents.items() if each is not Condition.FINISHED}
    return {"parent_jobs": tuple(parents), "parent_conditions": conditions, "singleton": "singleton" in items}


def show(job: JobInfo) -> str:
    kinds = {condition: kind for kind, condition in _CONDITIONS.items()} | {Condition.ANY_UNSUCCESSFUL: "afternotok"}
    conditions = job.spec.parent_conditions
    waits = [f"{kinds[conditions.get(id_, Condition.FINISHED)]}:{id_}" for id_ in job.awaited_jobs]
    if job.spec.singleton and job.pending and job.pending.code is PendingCode.DEPENDENCY:
        waits.append("singleton")
    return ",".join(f"{each}(unfulfilled)" for each in waits)


def _resolve_one(client: Client, item: str) -> list[tuple[list[JobInfo], Condition]]:
    kind, *names = f"afterany:{item}".split(":") if item[:1].isdigit() else item.split(":")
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

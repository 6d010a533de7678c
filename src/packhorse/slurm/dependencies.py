"""Turns `--dependency` into parent jobs and their conditions, and back."""

from typing import Any

from packhorse.client.calls import Client
from packhorse.model.api import JobInfo
from packhorse.model.reasons import PendingCode
from packhorse.model.spec.states import Condition, JobState
from packhorse.model.spec.values import MAX_LISTED
from packhorse.slurm import ids
from packhorse.slurm.options import Failure, unsupported

UNFINISHED = [state for state in JobState if not state.ended]

_CONDITIONS = {
    "after": Condition.STARTED,
    "afterany": Condition.ENDED,
    "afterok": Condition.FINISHED,
    "afternotok": Condition.UNSUCCESSFUL,
}
# From the weakest. Finished excludes its neighbours.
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
    parents: dict[int, Condition] = {}
    arrays: dict[int, Condition] = {}
    for name, condition in (wish for item in items if item != "singleton" for wish in _wishes(item)):
        if array_id := ids.whole_array(client, name):
            _add(arrays, array_id, Condition.ANY_UNSUCCESSFUL if condition is Condition.UNSUCCESSFUL else condition)
            continue
        if not (found := ids.find(client, name)):
            raise Failure(f"Job dependency problem: there is no job {name}")
        for job in (element for each in found for element in ids.unfolded(each)):
            _add(parents, job.id, condition)
            if len(parents) > MAX_LISTED:
                raise Failure(f"Job dependency problem: name at most {MAX_LISTED:,} jobs, or else whole arrays")
    return {
        "parent_jobs": tuple(parents),
        "parent_conditions": {job: each for job, each in parents.items() if each is not Condition.FINISHED},
        "parent_arrays": arrays,
        "singleton": "singleton" in items,
    }


def show(job: JobInfo) -> str:
    kinds = {condition: kind for kind, condition in _CONDITIONS.items()} | {Condition.ANY_UNSUCCESSFUL: "afternotok"}
    conditions = job.spec.parent_conditions
    waits = [f"{kinds[conditions.get(id_, Condition.FINISHED)]}:{id_}" for id_ in job.awaited_jobs]
    waits += (f"{kinds[job.spec.parent_arrays[id_]]}:{id_}_*" for id_ in job.awaited_arrays)
    if job.spec.singleton and job.pending and job.pending.code is PendingCode.DEPENDENCY:
        waits.append("singleton")
    return ",".join(f"{each}(unfulfilled)" for each in waits)


def _wishes(item: str) -> list[tuple[str, Condition]]:
    kind, *names = f"afterany:{item}".split(":") if item[:1].isdigit() else item.split(":")
    if kind in ("aftercorr", "afterburstbuffer", "expand"):
        raise unsupported(f"The dependency {kind}")
    if "+" in item:
        raise unsupported("A delay in a dependency")
    if kind not in _CONDITIONS or not names:
        raise Failure(f"Job dependency problem: {item!r} is not TYPE:ID[:ID...] or singleton")
    return [(name, _CONDITIONS[kind]) for name in names]


def _add(conditions: dict[int, Condition], parent: int, condition: Condition) -> None:
    both = {condition, conditions.get(parent, condition)}
    if Condition.FINISHED in both and both & {Condition.UNSUCCESSFUL, Condition.ANY_UNSUCCESSFUL}:
        raise Failure(f"Job dependency problem: job {parent} cannot both succeed and fail")
    conditions[parent] = max(both, key=_STRENGTHS.index)

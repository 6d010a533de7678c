"""Turns `--dependency` into parent jobs and their conditions, and back."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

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
    "aftercorr": Condition.CORRESPONDING,
}
# From the weakest. Finished excludes its neighbours.
_STRENGTHS = (
    Condition.STARTED,
    Condition.ENDED,
    Condition.CORRESPONDING,
    Condition.ANY_UNSUCCESSFUL,
    Condition.FINISHED,
    Condition.UNSUCCESSFUL,
)


class _Wish(NamedTuple):
    condition: Condition
    delay: int = 0


def resolve(client: Client, text: str) -> dict[str, Any]:
    """The fields of a JobSpec."""
    any_parent, items = "?" in text, [item.strip() for item in re.split("[,?]", text.lower()) if item.strip()]
    if any_parent and "," in text:
        raise Failure("Job dependency problem: join them all with `,` or all with `?`")
    if any_parent and "singleton" in items:
        raise unsupported("singleton among a choice of dependencies")
    parents: dict[int, _Wish] = {}
    arrays: dict[int, _Wish] = {}
    for name, wish in [each for item in items if item != "singleton" for each in _wishes(item)]:
        if array_id := ids.whole_array(client, name):
            one_failure = wish.condition is Condition.UNSUCCESSFUL
            _add(arrays, array_id, _Wish(Condition.ANY_UNSUCCESSFUL) if one_failure else wish, any_parent)
            continue
        if not (found := ids.find(client, name)):
            raise Failure(f"Job dependency problem: there is no job {name}")
        for job in (element for each in found for element in ids.unfolded(each)):
            is_corresponding = wish.condition is Condition.CORRESPONDING
            _add(parents, job.id, _Wish(Condition.FINISHED) if is_corresponding else wish, any_parent)
            if len(parents) > MAX_LISTED:
                raise Failure(f"Job dependency problem: name at most {MAX_LISTED:,} jobs, or else whole arrays")
    return {
        "parent_jobs": tuple(parents),
        "parent_conditions": {job: each for job, (each, _) in parents.items() if each is not Condition.FINISHED},
        "parent_arrays": {array: wish.condition for array, wish in arrays.items()},
        "parent_delays": {parent: wish.delay for parent, wish in (parents | arrays).items() if wish.delay},
        "any_parent": any_parent,
        "singleton": "singleton" in items,
    }


def show(job: JobInfo) -> str:
    spec = job.spec
    kinds = {condition: kind for kind, condition in _CONDITIONS.items()} | {Condition.ANY_UNSUCCESSFUL: "afternotok"}

    def delay(parent: int) -> str:
        return f"+{spec.parent_delays[parent] // 60}" if parent in spec.parent_delays else ""

    is_delayed = job.pending and job.pending.code is PendingCode.DEPENDENCY and job.pending.until
    delayed = spec.parent_delays.keys() if is_delayed else set[int]()
    parents = dict.fromkeys([*job.awaited_jobs, *sorted(delayed & set(spec.parent_jobs))])
    arrays = dict.fromkeys([*job.awaited_arrays, *sorted(delayed & spec.parent_arrays.keys())])
    waits = [f"{kinds[spec.parent_conditions.get(id_, Condition.FINISHED)]}:{id_}{delay(id_)}" for id_ in parents]
    waits += (f"{kinds[spec.parent_arrays[id_]]}:{id_}_*{delay(id_)}" for id_ in arrays)
    if spec.singleton and job.pending and job.pending.code is PendingCode.DEPENDENCY:
        waits.append("singleton")
    return ("?" if spec.any_parent else ",").join(f"{each}(unfulfilled)" for each in waits)


def _wishes(item: str) -> Iterator[tuple[str, _Wish]]:
    kind, *names = f"afterany:{item}".split(":") if item[:1].isdigit() else item.split(":")
    if kind == "expand":
        raise unsupported(f"The dependency {kind}")
    kind = "afterany" if kind == "afterburstbuffer" else kind  # No job has anything to stage out.
    if kind not in _CONDITIONS or not names:
        raise Failure(f"Job dependency problem: {item!r} is not TYPE:ID[:ID...] or singleton")
    for name, plus, minutes in (name.partition("+") for name in names):
        if plus and not re.fullmatch("[0-9]{1,7}", minutes):
            raise Failure(f"Job dependency problem: {minutes[:40]!r} is not a number of minutes")
        # Slurm takes a delay after any type, and heeds it only after this one.
        yield name, _Wish(_CONDITIONS[kind], 60 * int(minutes or 0) if kind == "after" else 0)


def _add(wishes: dict[int, _Wish], parent: int, wish: _Wish, any_parent: bool) -> None:
    """A parent that is named twice must meet the stronger condition, or in a choice the weaker."""
    earlier = wishes.setdefault(parent, wish)
    both, delays = {wish.condition, earlier.condition}, (wish.delay, earlier.delay)
    if len(both) > 1 and (Condition.CORRESPONDING in both or (any_parent and any(delays))):
        raise unsupported(f"Naming job {parent} with both of these dependencies")
    exclusive = Condition.FINISHED in both and both & {Condition.UNSUCCESSFUL, Condition.ANY_UNSUCCESSFUL}
    if exclusive and not any_parent:
        raise Failure(f"Job dependency problem: job {parent} cannot both succeed and fail")
    choose = min if any_parent else max
    wishes[parent] = _Wish(Condition.ENDED if exclusive else choose(both, key=_STRENGTHS.index), choose(delays))

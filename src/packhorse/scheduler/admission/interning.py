"""Jobs that are submitted in a loop are mostly alike, so each keeps no copy of what the one before it has."""

from typing import TypeVar

from msgspec.structs import replace

from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.scheduler.state import Job

Spec = TypeVar("Spec", JobSpec, TaskSpec)


def share_specs(job: Job, earlier: Job | None) -> None:
    if earlier:
        job.spec = _shared(job.spec, earlier.spec, ("env", "inheritance"))
        for task, other in zip(job.tasks, earlier.tasks, strict=False):
            task.spec = _shared(task.spec, other.spec, ("env", "script"))


def _shared(spec: Spec, other: Spec, large_fields: tuple[str, ...]) -> Spec:
    if spec == other:
        return other
    alike = {name: value for name in large_fields if (value := getattr(other, name)) and value == getattr(spec, name)}
    return replace(spec, **alike) if alike else spec

"""Slurm's names for jobs: `7`, `7_2` and `7_[1-3]`, and the lists of indices that arrays are made from."""

import re

from packhorse.client.calls import Client
from packhorse.model import api, hostlists
from packhorse.model.api import JobInfo
from packhorse.model.errors import NotFound
from packhorse.model.spec.values import INT32_MAX, MAX_LISTED
from packhorse.slurm.options import Failure


def parse_indices(text: str) -> list[int]:
    """The sorted indices of a list such as `0-15:4,20`. Raises ValueError."""
    indices: set[int] = set()
    for item in text.strip().removeprefix("[").removesuffix("]").split(","):
        found = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10})(?::0*([1-9]\d{0,9}))?)?", item.strip(), re.ASCII)
        if found is None or not (first := int(found[1])) <= (last := int(found[2] or first)) <= INT32_MAX:
            raise ValueError(f"{item[:40]!r} is not an index or a rising range")
        indices.update(range(first, last + 1, int(found[3] or 1))[: MAX_LISTED + 1])
        if len(indices) > MAX_LISTED:
            raise ValueError(f"an array has at most {MAX_LISTED:,} jobs")
    return sorted(indices)


def split(text: str) -> list[str]:
    """The ids of a list, whose commas may also be inside brackets."""
    return re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text)


def find(client: Client, text: str) -> list[JobInfo]:
    """The jobs that an id names, oldest first, or none. An array's id names all of its elements."""
    found = re.fullmatch(r"0*([1-9]\d{0,14})(?:_(\d+|\*|\[[^%]*)(?:%\d+\])?)?", text, re.ASCII)
    try:
        if found is None:
            raise ValueError
        indices = None if found[2] in (None, "*") else set(parse_indices(found[2]))
    except ValueError:
        raise Failure(f"Invalid job id {text}") from None
    job_id = int(found[1])
    if not found[2]:
        try:
            job = client.job(job_id)
            if job.element is None or job.element.array_id != job_id:
                return [job]
        except NotFound:
            pass  # The element whose id the array has may have been purged before the others.
    elements = reversed(list(client.jobs(api.JobFilter(array=job_id))))
    return [job for job in elements if job.element and (indices is None or job.element.index in indices)]


def is_whole_array(text: str, found: list[JobInfo]) -> bool:
    """Whether an id, for which `find` gave these jobs, names an array rather than some of its elements."""
    return len(found) > 1 and text.partition("_")[2] in ("", "*")


def show(job: JobInfo) -> str:
    return f"{job.element.array_id}_{job.element.index}" if job.element else str(job.id)


def show_indices(indices: list[int]) -> str:
    folded = hostlists.fold(map(str, indices))
    return folded.removeprefix("[").removesuffix("]")

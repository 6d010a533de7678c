"""Slurm's names for jobs: `7`, `7_2` and `7_[1-3]`, and the lists of indices that arrays are made from."""

import pwd
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from operator import itemgetter

from msgspec.structs import replace

from packhorse.client.calls import Client
from packhorse.model import api
from packhorse.model.api import JobInfo
from packhorse.model.arrays import MAX_ELEMENTS, ElementRange, in_order, joined
from packhorse.model.errors import NotFound, WrongState
from packhorse.model.ranges import RangeSet
from packhorse.model.spec.values import INT32_MAX, MAX_LISTED
from packhorse.slurm.options import Failure

_NAME = re.compile(r"0*([1-9]\d{0,14})(?:_(\d+|\*|\[[^%]*)(?:%\d+\])?)?", re.ASCII)
_FEW = 20
"""So many elements are fetched one by one, rather than by listing their array."""


def parse_indices(text: str) -> list[range]:
    """The rising ranges of a list such as `0-15:4,20`. Raises ValueError."""
    parts = []
    for item in text.strip().removeprefix("[").removesuffix("]").split(","):
        found = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10})(?::0*([1-9]\d{0,9}))?)?", item.strip(), re.ASCII)
        if found is None or not (first := int(found[1])) <= (last := int(found[2] or first)) <= INT32_MAX:
            raise ValueError(f"{item[:40]!r} is not an index or a rising range")
        parts.append(range(first, last + 1, min(int(found[3] or 1), INT32_MAX)))
    return in_order(parts, 2 * MAX_ELEMENTS)


def split(text: str) -> list[str]:
    """The ids of a list, whose commas may also be inside brackets."""
    return re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text)


def find(client: Client, text: str) -> list[JobInfo]:
    """The jobs that an id names, oldest first and folded, or none. An array's id names all of its elements."""
    job_id, indices = _parse(text)
    with suppress(NotFound):  # The element whose id the array has may have been purged before the others.
        job = client.job(job_id)
        if job.element is None or job.element.array_id != job_id:
            return [] if "_" in text else [job]
        is_even = job.element.first + (job.element.count - 1) * job.element.step == job.element.last
        if is_even and indices and sum(map(len, indices)) <= _FEW:
            return list(_siblings(client, job, chain(*indices)))
    listed = list(client.jobs(api.JobFilter(array=job_id, folded=True)))[::-1]
    return [part for job in listed if (part := _narrowed(job, indices))] if indices else listed


def whole_array(client: Client, text: str) -> int | None:
    """The id of the array, if the text names all of one."""
    job_id, indices = _parse(text)
    exists = not indices and next(client.jobs(api.JobFilter(array=job_id, folded=True, limit=1)), None)
    return job_id if exists else None


def unfolded(job: JobInfo) -> Iterator[JobInfo]:
    if not job.ranges:
        yield job
    for each in job.ranges:
        yield from map(job.as_element, each.ids, each.indices)


def distinct(jobs: Iterable[JobInfo]) -> Iterator[JobInfo]:
    """Each element once, however many ids name it."""
    seen = RangeSet()
    for job in jobs:
        if not job.ranges:
            if job.id not in seen:
                yield job
            seen.add(job.id)
            continue
        ranges: list[ElementRange] = []
        for each in job.ranges:
            ranges += (each.within(*span) for span in seen.gaps(each.first_id, each.last_id))
            seen.add(each.first_id, each.last_id)
        if ranges:
            yield _standing_for(job, ranges)


def act(
    client: Client,
    job: JobInfo,
    method: str,
    path: str,
    body: api.ForElements,
    still_applies: Callable[[JobInfo], bool] = lambda job: True,
) -> api.Receipt:
    """Make a request of all that a job of a folded listing stands for. `path` follows the job's own.

    Elements that have left the record since it was listed get requests of their own, if those still apply.
    """
    if not job.ranges:
        return client.change(method, f"/jobs/{job.id}{path}", body)
    left, receipt = RangeSet(), api.Receipt()
    for each in job.ranges:
        left.add(each.first_id, each.last_id)
    while spans := left.spans()[-MAX_LISTED:]:
        now = client.job(spans[-1][1])
        left.discard(now.id)
        try:
            if still_applies(now):
                receipt = client.change(method, f"/jobs/{now.id}{path}", replace(body, elements=spans))
                for span in receipt.elements:
                    left.discard(*span)
        except WrongState:
            if client.job(now.id).start_time is None:  # All that share its record would be refused alike.
                raise
    return receipt


def show(job: JobInfo) -> str:
    return f"{job.element.array_id}_{job.element.index}" if job.element else str(job.id)


def show_indices(parts: Iterable[range]) -> str:
    """As in Slurm, a step is written only where it saves much."""
    runs = joined(sorted(parts, key=lambda part: part.start))
    pieces = ([run] if run.step == 1 or len(run) > 5 else [range(each, each + 1) for each in run] for run in runs)
    return ",".join(map(_show_range, joined(chain.from_iterable(pieces), step=1)))


def _show_range(indices: range) -> str:
    if len(indices) == 1:
        return str(indices[0])
    return f"{indices[0]}-{indices[-1]}" + (f":{indices.step}" if indices.step > 1 else "")


def _parse(text: str) -> tuple[int, list[range]]:
    """The job's id, and the indices that follow it, if any."""
    with suppress(ValueError):
        if found := _NAME.fullmatch(text):
            return int(found[1]), [] if found[2] in (None, "*") else parse_indices(found[2])
    raise Failure(f"Invalid job id {text}")


def _siblings(client: Client, job: JobInfo, indices: Iterable[int]) -> Iterator[JobInfo]:
    """Elements of the job's array, whose indices are evenly spaced."""
    element = job.element
    assert element
    for index in indices:
        if index in range(element.first, element.last + 1, element.step):
            with suppress(NotFound):
                yield client.job(job.id + (index - element.index) // element.step)


def _narrowed(job: JobInfo, indices: list[range]) -> JobInfo | None:
    """The job as it would be if it stood only for those of its elements that have these indices."""
    assert job.element
    ranges: list[ElementRange] = []
    for each in job.ranges or [ElementRange(job.id, job.id, job.element.index, 1, job.id)]:
        own = each.indices
        low, high = bisect_left(indices, own[0], key=itemgetter(-1)), bisect_right(indices, own[-1], key=itemgetter(0))
        for wanted in indices[low:high]:
            near = each.ids[bisect_left(own, wanted[0]) : bisect_right(own, wanted[-1])]
            if wanted.step == 1:
                runs = [near] if near else []
            else:
                runs = joined((range(id_, id_ + 1) for id_ in near if each.index_of(id_) in wanted), step=1)
            ranges += (each.within(run[0], run[-1]) for run in runs)
    if not ranges:
        return None
    return _standing_for(job, ranges) if job.ranges else job


def _standing_for(job: JobInfo, ranges: list[ElementRange]) -> JobInfo:
    part = job.as_element(ranges[-1].last_id, ranges[-1].indices[-1])
    part.ranges = ranges
    return part


def user_name(user: str) -> str:
    """A user may be given by name or by number."""
    with suppress(KeyError, ValueError, OverflowError):
        return pwd.getpwuid(int(user)).pw_name
    return user

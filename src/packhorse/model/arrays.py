"""The indices of an array, and its elements' ids, as ranges. Ids are consecutive, and rise with the indices."""

from collections.abc import Iterable
from itertools import chain, pairwise
from typing import Annotated

from msgspec import Meta, Struct

from packhorse.model.spec.values import MAX_LISTED, Count, Id, Positive

MAX_ELEMENTS = 1_000_000

IdSpans = Annotated[list[tuple[Id, Id]], Meta(max_length=MAX_LISTED)]
"""Pairs of a first and a last id."""


class IndexRange(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """The first index, the highest that may follow, and the step between them."""

    first: Count
    last: Count
    step: Positive = 1


class ElementRange(Struct, frozen=True, gc=False):
    """Elements that have never run, and for which the job `job_id` stands."""

    first_id: int
    last_id: int
    first_index: int
    step: int
    job_id: int

    @property
    def ids(self) -> range:
        return range(self.first_id, self.last_id + 1)

    @property
    def indices(self) -> range:
        return range(self.first_index, self.index_of(self.last_id) + 1, self.step)

    def index_of(self, element_id: int) -> int:
        return self.first_index + (element_id - self.first_id) * self.step

    def within(self, first_id: int, last_id: int) -> "ElementRange":
        """The part between these ids. It may be empty."""
        first_id, last_id = max(first_id, self.first_id), min(last_id, self.last_id)
        return ElementRange(first_id, last_id, self.index_of(first_id), self.step, self.job_id)


def in_order(parts: Iterable[range], most_overlapping: int) -> list[range]:
    """Each index once and rising. Ranges that overlap must be counted out, hence their limit. Raises ValueError."""
    parts = sorted(parts, key=lambda part: part.start)
    if not all(parts):
        raise ValueError("a range of indices must rise")
    if any(earlier[-1] >= later[0] for earlier, later in pairwise(parts)):
        if sum(map(len, parts)) > most_overlapping:
            raise ValueError(f"ranges that overlap can have {most_overlapping:,} indices in all")
        parts = (range(index, index + 1) for index in sorted(set(chain(*parts))))
    return joined(parts)


def check_size(indices: list[range]) -> None:
    """Raises ValueError if these are too many for one array."""
    if sum(map(len, indices)) > MAX_ELEMENTS:
        raise ValueError(f"an array has at most {MAX_ELEMENTS:,} jobs")
    if len(indices) > MAX_LISTED:
        raise ValueError(f"an array has at most {MAX_LISTED:,} ranges of indices")


def joined(rising: Iterable[range], step: int | None = None) -> list[range]:
    """With each range added to the one that it continues. With a `step`, only ranges of that step are made."""
    ranges: list[range] = []
    for part in rising:
        if ranges:
            gap = part[0] - ranges[-1][-1]
            if step in (None, gap) and all(len(each) == 1 or each.step == gap for each in (ranges[-1], part)):
                ranges[-1] = range(ranges[-1][0], part[-1] + 1, gap)
                continue
        ranges.append(part)
    return ranges

"""The jobs that want more than they have, in one line for each shape of request.

When the first of a line cannot be served, neither can the rest, so a pass looks at lines rather than at jobs.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

Rank = tuple[int, int, int]
"""Negated priority, position, job id. The lowest goes first."""

Shape = TypeVar("Shape", bound=Hashable)


class Queue(Generic[Shape]):
    def __init__(self) -> None:
        self._lines: dict[Shape, list[Rank]] = {}
        self._places: dict[int, tuple[Shape, Rank]] = {}

    def shape_of(self, job_id: int) -> Shape | None:
        place = self._places.get(job_id)
        return place[0] if place else None

    def file(self, rank: Rank, shape: Shape | None) -> None:
        """Put a job in the line for `shape`; with None, in no line."""
        job_id = rank[-1]
        if place := self._places.pop(job_id, None):
            line = self._lines[place[0]]
            del line[bisect_left(line, place[1])]
            if not line:
                del self._lines[place[0]]
        if shape is not None:
            line = self._lines.setdefault(shape, [])
            # A line shares one copy of its shape, which is near a kilobyte.
            self._places[job_id] = self._places[line[0][-1]][0] if line else shape, rank
            insort(line, rank)

    def fronts(self) -> list[Rank]:
        return [line[0] for line in self._lines.values()]

    def members(self, shape: Shape) -> Sequence[Rank]:
        return self._lines[shape]

    def behind(self, rank: Rank, shape: Shape) -> Rank | None:
        line = self._lines.get(shape, [])
        position = bisect_right(line, rank)
        return line[position] if position < len(line) else None

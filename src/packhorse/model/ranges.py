"""A set of integers kept as ranges, so that a million sub-tasks cost a few bytes."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

_NO_EDGES = array("q")
"""Most sets stay empty, and every task has four. They share this, which is never changed."""


class RangeSet:
    __slots__ = ("_edges", "_size")

    def __init__(self, numbers: Iterable[int] = ()) -> None:
        # Sorted edges of half-open ranges: a number is a member when an odd count of edges is at or below it.
        self._edges = _NO_EDGES
        self._size = 0
        for number in numbers:
            self.add(number)

    @classmethod
    def span(cls, first: int, last: int) -> "RangeSet":
        numbers = cls()
        numbers.add(first, last)
        return numbers

    def __len__(self) -> int:
        return self._size

    def __contains__(self, number: int) -> bool:
        return bisect_right(self._edges, number) % 2 == 1

    def __iter__(self) -> Iterator[int]:
        for position in range(0, len(self._edges), 2):
            yield from range(self._edges[position], self._edges[position + 1])

    def first(self) -> int:
        """The lowest member, or 0 if there is none."""
        return self._edges[0] if self._edges else 0

    def __str__(self) -> str:
        return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in self.spans())

    def spans(self) -> list[tuple[int, int]]:
        """The members as (first, last) pairs, both inclusive."""
        return [(start, stop - 1) for start, stop in zip(self._edges[::2], self._edges[1::2], strict=True)]

    def gaps(self, first: int, last: int) -> list[tuple[int, int]]:
        """The same for the numbers from `first` to `last` that are no members."""
        low, high = bisect_right(self._edges, first), bisect_right(self._edges, last)
        edges = [*([] if low % 2 else [first]), *self._edges[low:high], *([] if high % 2 else [last + 1])]
        return [(start, stop - 1) for start, stop in zip(edges[::2], edges[1::2], strict=True)]

    def within(self, other: "RangeSet") -> "RangeSet":
        """The numbers that both have."""
        both = RangeSet()
        for first, last in self.spans():
            both.add(first, last)
            for gap in other.gaps(first, last):
                both.discard(*gap)
        return both

    def add(self, first: int, last: int | None = None) -> None:
        self._paint(first, (first if last is None else last) + 1, member=True)

    def discard(self, first: int, last: int | None = None) -> None:
        self._paint(first, (first if last is None else last) + 1, member=False)

    def update(self, other: "RangeSet") -> None:
        for first, last in other.spans():
            self.add(first, last)

    def take(self, count: int) -> list[int]:
        """Remove and return the lowest `count` members."""
        taken: list[int] = []
        while self._edges and len(taken) < count:
            first = self._edges[0]
            stop = min(self._edges[1], first + count - len(taken))
            taken.extend(range(first, stop))
            self._size -= stop - first
            if stop < self._edges[1]:
                self._edges[0] = stop
            else:
                del self._edges[:2]
        return taken

    def _paint(self, start: int, stop: int, *, member: bool) -> None:
        if start >= stop:
            return
        low, high = bisect_left(self._edges, start), bisect_right(self._edges, stop)
        starts_inside, stops_inside = low % 2 == 1, high % 2 == 1
        covered = [start, *self._edges[low:high]] if starts_inside else list(self._edges[low:high])
        if stops_inside:
            covered.append(stop)
        self._size += (stop - start if member else 0) - (sum(covered[1::2]) - sum(covered[::2]))
        edges = [] if starts_inside == member else [start]
        if stops_inside != member:
            edges.append(stop)
        if self._edges is _NO_EDGES:
            self._edges = array("q", edges)
        else:
            self._edges[low:high] = array("q", edges)

"""The jobs that want more than they have, in one queue class for each shape of request.

When the first of a class cannot be served, neither can the rest, so a pass looks at classes rather than at jobs.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

SortKey = tuple[int, int, int, int]
"""Negated priority, nice value, position, job id. The lowest goes first."""

Class = TypeVar("Class", bound=Hashable)


class Queue(Generic[Class]):
    def __init__(self) -> None:
        self._members: dict[Class, list[SortKey]] = {}
        self._places: dict[int, tuple[Class, SortKey]] = {}

    def class_of(self, job_id: int) -> Class | None:
        place = self._places.get(job_id)
        return place[0] if place else None

    def file(self, sort_key: SortKey, queue_class: Class | None) -> None:
        """Put a job in this class; with None, in none."""
        job_id = sort_key[-1]
        if place := self._places.pop(job_id, None):
            members = self._members[place[0]]
            del members[bisect_left(members, place[1])]
            if not members:
                del self._members[place[0]]
        if queue_class is not None:
            members = self._members.setdefault(queue_class, [])
            # The members share one copy of their class, which is near a kilobyte.
            self._places[job_id] = self._places[members[0][-1]][0] if members else queue_class, sort_key
            insort(members, sort_key)

    def fronts(self) -> list[SortKey]:
        return [members[0] for members in self._members.values()]

    def members(self, queue_class: Class) -> Sequence[SortKey]:
        return self._members[queue_class]

    def behind(self, sort_key: SortKey, queue_class: Class) -> SortKey | None:
        members = self._members.get(queue_class, [])
        position = bisect_right(members, sort_key)
        return members[position] if position < len(members) else None

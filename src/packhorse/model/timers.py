"""Deadlines for the pure cores, which are told the time and never read a clock."""

import heapq
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Timers(Generic[Key]):
    def __init__(self) -> None:
        self._deadlines: dict[Key, float] = {}
        self._heap: list[tuple[float, int, Key]] = []
        self._tie_breaker = count()

    def __contains__(self, key: Key) -> bool:
        return key in self._deadlines

    def set(self, key: Key, when: float) -> None:
        """Set or move a deadline."""
        self._deadlines[key] = when
        heapq.heappush(self._heap, (when, next(self._tie_breaker), key))
        if len(self._heap) > 64 + 2 * len(self._deadlines):
            self._heap = sorted(entry for entry in self._heap if self._deadlines.get(entry[2]) == entry[0])

    def cancel(self, key: Key) -> None:
        self._deadlines.pop(key, None)

    def earliest(self) -> float | None:
        while self._heap:
            when, _, key = self._heap[0]
            if self._deadlines.get(key) == when:
                return when
            heapq.heappop(self._heap)
        return None

    def pop_due(self, now: float) -> Iterator[Key]:
        while (when := self.earliest()) is not None and when <= now:
            key = heapq.heappop(self._heap)[2]
            del self._deadlines[key]
            yield key

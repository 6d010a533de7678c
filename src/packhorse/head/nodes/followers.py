"""The jobs whose output somebody is reading at this moment, and which pruning therefore spares."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_RETURN_SECONDS = 3
"""How long readers have to come back to a head that has started."""


class Followers:
    def __init__(self) -> None:
        self._readers: Counter[int] = Counter()
        self._known_at = time.monotonic() + _RETURN_SECONDS

    @contextmanager
    def following(self, job_id: int) -> Iterator[None]:
        self._readers[job_id] += 1
        try:
            yield
        finally:
            self._readers[job_id] -= 1
            if not self._readers[job_id]:
                del self._readers[job_id]

    def jobs(self) -> frozenset[int] | None:
        """None while any job may have a reader."""
        return frozenset(self._readers) if time.monotonic() >= self._known_at else None

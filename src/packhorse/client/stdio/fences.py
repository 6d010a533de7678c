"""Joins the MPI servers of a step's nodes, and notices when its ranks can no longer all meet. It only decides."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from packhorse.model.protocol import pmi
from packhorse.model.protocol.streams import CHUNK_BYTES

_DECODER = msgspec.msgpack.Decoder(pmi.News)


class Breach(NamedTuple):
    """Why the step must end."""

    rank: int
    problem: str
    exit_code: int | None = None
    """If not set, the rank's own."""


class _Outbox:
    """What one server has yet to take. All servers share the bytes."""

    def __init__(self) -> None:
        self.frames: deque[bytes] = deque()
        self._start = 0

    def take(self, offset: int) -> bytes | None:
        while self.frames and offset >= self._start + len(self.frames[0]):
            self._start += len(self.frames.popleft())
        start = offset - self._start
        return self.frames[0][start : start + CHUNK_BYTES] if self.frames else None


class Fences:
    def __init__(self, places: Sequence[str]) -> None:
        self._places, self._node_count = places, len(set(places))
        self._frames: dict[int, pmi.Frames[pmi.News]] = {}
        self._outboxes: dict[int, _Outbox] = {}
        self._waiting: dict[tuple[int, ...] | None, dict[str, deque[tuple[int, bytes]]]] = {}
        """By the ranks that meet and then by node: who spoke for the node, and its data."""
        self._entries: Counter[int] = Counter()
        """A rank may be a script that runs several MPI programs, so this counts them."""
        self._inside: set[int] = set()
        self._first_gone: int | None = None
        """Of the ranks that have ended, the one that ran the fewest."""
        self.breach: Breach | None = None

    def hear(self, rank: int, data: bytes) -> bool:
        """True if servers have more to take."""
        released = False
        for news in self._frames.setdefault(rank, pmi.Frames(_DECODER)).feed(data):
            match news:
                case pmi.Entered():
                    self._entries[rank] += 1
                    self._inside.add(rank)
                    self._look_for_absentee([rank])
                case pmi.Left():
                    self._inside.discard(rank)
                case pmi.Aborted(exit_code, problem):
                    self._break(rank, problem or f"it called MPI_Abort with the code {exit_code}.", exit_code)
                case pmi.Fence():
                    released |= self._join(rank, news)
        return released

    def rank_ended(self, rank: int) -> None:
        if rank in self._inside:
            self._break(rank, "it ended without calling MPI_Finalize.")
        elif self._first_gone is None or self._entries[rank] < self._entries[self._first_gone]:
            self._first_gone = rank
            self._look_for_absentee(list(self._inside))

    def take(self, rank: int, offset: int) -> bytes | None:
        """What follows `offset`, before which the server that speaks through this rank needs nothing again."""
        return self._outboxes[rank].take(offset) if rank in self._outboxes else None

    def _join(self, rank: int, fence: pmi.Fence) -> bool:
        arrived = self._waiting.setdefault(fence.ranks, {})
        arrived.setdefault(self._places[rank], deque()).append((rank, fence.data))
        if len(arrived) < (len({self._places[each] for each in fence.ranks}) if fence.ranks else self._node_count):
            return False
        parts = dict(queue.popleft() for queue in arrived.values())
        if still_waiting := {node: queue for node, queue in self._waiting.pop(fence.ranks).items() if queue}:
            self._waiting[fence.ranks] = still_waiting
        if sum(map(len, parts.values())) > pmi.MAX_FENCE_BYTES:
            self._break(rank, f"the ranks published more than {pmi.MAX_FENCE_BYTES // 2**20} MiB.", 1)
            return False
        release = pmi.frame(pmi.Release(fence.ranks, list(parts.values())))
        for speaker in parts:
            self._outboxes.setdefault(speaker, _Outbox()).frames.append(release)
        return True

    def _look_for_absentee(self, inside: list[int]) -> None:
        gone = self._first_gone
        if gone is not None and any(self._entries[rank] > self._entries[gone] for rank in inside):
            advice = "Tasks that are not one MPI program need --mpi=none."
            self._break(gone, f"it ended without calling MPI_Init, where other tasks wait for it. {advice}")

    def _break(self, rank: int, problem: str, exit_code: int | None = None) -> None:
        self.breach = self.breach or Breach(rank, problem, exit_code)

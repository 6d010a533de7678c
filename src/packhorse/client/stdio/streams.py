"""The client's end of the streams of a step's ranks on one node. It outlasts any number of broken splices."""

import os
import select
import threading
import time
from collections.abc import Collection
from contextlib import closing, suppress
from typing import Protocol

import msgspec

from packhorse.client.calls import Client
from packhorse.client.wire.websocket import WebSocket
from packhorse.model.errors import PackhorseError, Unavailable
from packhorse.model.protocol import streams
from packhorse.model.protocol.messages import PipedStream, StepStreams

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1
_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(streams.ToClient).decode


class Source(Protocol):
    def take(self, rank: int, offset: int) -> bytes | None:
        """The rank's input from `offset` on. Empty at the end, and None for not yet."""


class Audience:
    """Hears of a node's streams, from the thread of that node. By itself it ignores them."""

    def write(self, rank: int, stream: streams.Stream, data: bytes) -> None:
        """Each byte comes once, and in order. While this blocks, so in the end do the tasks."""

    def take_for_mpi(self, rank: int, offset: int) -> bytes | None:
        """The rank's stream TO_MPI from `offset` on, or None for not yet."""
        return None

    def task_ended(self, ended: streams.Ended) -> None:
        """Follows the last of the rank's output."""

    def node_done(self, node: str, problem: str) -> None:
        """`problem` says why output may be missing, if it may."""


class NodeStreams:
    def __init__(
        self,
        client: Client,
        job_id: int,
        purpose: StepStreams | PipedStream,
        node: str,
        ranks: Collection[int],
        feed: Source,
        to: Audience,
    ) -> None:
        self._client, self._job_id, self._purpose, self._node = client, job_id, purpose, node
        self._feed, self._audience = feed, to
        self._running = set(ranks)
        self._received = {(rank, stream): 0 for rank in ranks for stream in streams.TO_CLIENT}
        self._resize: streams.Resize | None = None
        self._over = False
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def wake(self) -> None:
        os.eventfd_write(self._bell, 1)

    def resize(self, resize: streams.Resize) -> None:
        self._resize = resize
        self.wake()

    def finish(self) -> None:
        """The step has ended, so fetch what is left and wait for no task that never started."""
        self._over = True
        self.wake()

    def _run(self) -> None:
        problem, pause = "its streams could not be read.", _FIRST_PAUSE_SECONDS
        try:
            while self._running:
                try:
                    with closing(self._client.splice(self._job_id, self._node, self._purpose)) as splice:
                        pause = _FIRST_PAUSE_SECONDS
                        self._converse(splice)
                    break
                except (OSError, Unavailable):
                    pass
                except PackhorseError as refusal:
                    if self._over:
                        problem = str(refusal)
                        return
                time.sleep(pause if self._running else 0)
                pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
            problem = ""
        finally:
            self._audience.node_done(self._node, problem)

    def _converse(self, splice: WebSocket) -> None:
        poll = select.poll()
        for source in (splice.fileno(), self._bell):
            poll.register(source, select.POLLIN)
        wanted: dict[tuple[int, streams.InputStream], int] = {}
        heard, finishing, size = False, False, None
        while True:
            for (rank, stream), offset in list(wanted.items()):
                take = self._audience.take_for_mpi if stream == streams.TO_MPI else self._feed.take
                if (data := take(rank, offset)) is not None:
                    splice.send(_encode(streams.Input(rank, wanted.pop((rank, stream)), data, stream)))
            if heard and self._resize is not size:  # Until the node speaks of the task, it may not have it.
                splice.send(_encode(size := self._resize))
            if not finishing and (finishing := self._over or not self._running):
                splice.send(_encode(streams.Finish()))
            ready = dict(poll.poll())
            with suppress(BlockingIOError):
                os.eventfd_read(self._bell)
            if splice.fileno() not in ready:
                continue
            for message in map(_decode, splice.receive()):
                heard = True
                match message:
                    case streams.Output():
                        splice.send(_encode(self._deliver(message)))
                    case streams.Wanted(rank, offset, stream):
                        wanted[rank, stream] = offset
                    case streams.Ended(rank):
                        if rank in self._running:
                            self._running.remove(rank)
                            self._audience.task_ended(message)
                        splice.send(_encode(streams.Forget(rank)))
                    case streams.Drained():
                        return

    def _deliver(self, output: streams.Output) -> streams.Taken:
        """After a break, the node repeats whatever it had not heard to be taken."""
        key, end = (output.rank, output.stream), output.offset + len(output.data)
        if fresh := output.data[max(0, self._received[key] - output.offset) :]:
            self._audience.write(*key, fresh)
            self._received[key] = end
        return streams.Taken(*key, end)

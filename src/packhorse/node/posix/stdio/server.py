"""The node manager's end of attached streams: it keeps each task's rings, and serves them to the step's client.

A step has a folder, and each of its ranks has there its rings, two bells and, at last, a note of how it ended. All
that matters is in those files, so a new node manager or a new splice goes on from where the last one stopped.
"""

import asyncio
import hashlib
import os
import shutil
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from packhorse.model.protocol import messages, streams
from packhorse.model.protocol.messages import AttemptResult, Outcome, PipedStream, Report, Start, StepStreams
from packhorse.model.protocol.streams import CHUNK_BYTES, FROM_MPI, TO_CLIENT, TO_MPI
from packhorse.node.executor import Peer
from packhorse.node.posix.stdio.rings import WINDOW_BYTES, Rings

_KEPT_SECONDS = 24 * 3600
"""How long the last output of a step waits for a client that has gone."""
_CALLS_FOR_A_CLIENT = 3
_FOR_RUNNER, _FOR_MANAGER, _END, _EMPTIED = ".runner", ".manager", ".end", "emptied"
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(streams.FromClient).decode


class _Absence(Struct):
    """How long a piped input has had no client. It counts calls of the head, since that may be what is away."""

    calls: int = 0
    has_visited: bool = False


class Switchboard:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._running: dict[str, Path] = {}
        """The rings, by work id."""
        self._visits: dict[Path, _Visit] = {}
        self._piped: dict[Path, _Absence] = {}
        """The folders of the tasks that have only their input here."""

    def adopt(self, order: Start) -> Path | None:
        """Returns the path of the work's rings, if it has any."""
        if order.step and order.step.number is not None:
            step = StepStreams(order.step.number, int(order.slurm.get(streams.RESTARTS_VARIABLE, 0)))
            path = self._folder_of(order.job_id, order.job_generation, step) / str(order.step.rank)
        elif order.task.piped_input and not order.step:
            path = self._folder_of(order.job_id, order.job_generation, PipedStream(order.work_id)) / "0"
            self._piped[path.parent] = _Absence(has_visited=path.parent in self._visits)
        else:
            return None
        self._running[order.work_id] = path
        return path

    def create(self, order: Start) -> list[int]:
        """The descriptors for the runner's Attachment, if the work has one. The caller closes them."""
        if (path := self.adopt(order)) is None:
            return []
        self._folder.mkdir(mode=0o700, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        _remove(path)
        for bell in (_FOR_RUNNER, _FOR_MANAGER):
            os.mkfifo(path.with_suffix(bell), 0o600)
        for file in (path, path.parent / _EMPTIED):
            file.touch(0o600)
        self._stir(path.parent)
        return _open(path, path.with_suffix(_FOR_RUNNER), path.with_suffix(_FOR_MANAGER), path.parent / _EMPTIED)

    def end(self, report: Report) -> None:
        path = self._running.pop(report.work_id, None)
        if path and self._piped.pop(path.parent, None):
            shutil.rmtree(path.parent, ignore_errors=True)
        elif path and path.exists():
            result = report.results[0] if report.results else AttemptResult(0, Outcome.STOPPED)
            ended = streams.Ended(int(path.name), result.outcome, result.exit_code, result.signal, result.message)
            with suppress(OSError):  # The client also hears it from the head.
                path.with_suffix(_END).write_bytes(_encode(ended))
            self._stir(path.parent)

    def prune(self) -> None:
        for folder, absence in self._piped.items():
            absence.calls = 0 if folder in self._visits else absence.calls + 1
            if absence.calls == _CALLS_FOR_A_CLIENT:
                with suppress(OSError):
                    _give_up_client(folder / "0", absence)
        in_use = {path.parent for path in self._running.values()} | self._visits.keys()
        with suppress(OSError):
            for folder in set(self._folder.iterdir()) - in_use:
                if folder.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    shutil.rmtree(folder)

    async def serve(self, request: messages.OpenSplice, purpose: StepStreams | PipedStream, peer: Peer) -> None:
        """Until the splice breaks, or the client asks for another."""
        folder = self._folder_of(request.job_id, request.job_generation, purpose)
        if folder in self._piped:
            self._piped[folder].has_visited = True
        if replaced := self._visits.get(folder):
            replaced.cancel()
        self._visits[folder] = visit = _Visit(folder, peer)
        try:
            await visit.run()
        finally:
            if self._visits.get(folder) is visit:
                del self._visits[folder]

    def _folder_of(self, job_id: int, generation: str, which: StepStreams | PipedStream) -> Path:
        if isinstance(which, PipedStream):
            name, key = "input", generation + which.work_id
        else:
            name, key = f"{which.number}-{which.restarts}", generation
        return self._folder / f"{job_id}.{name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"

    def _stir(self, folder: Path) -> None:
        if visit := self._visits.get(folder):
            visit.look_again()


class _Task:
    """What one splice has been told of one task."""

    def __init__(self, path: Path) -> None:
        self.path, self.rank = path, int(path.name)
        self.rings = Rings(*_open(path, path.with_suffix(_FOR_MANAGER), path.with_suffix(_FOR_RUNNER)))
        self.sent = {stream: self.rings.streams[stream].taken.get() for stream in TO_CLIENT}
        self.asked: dict[int, int] = {}
        self.ended: streams.Ended | None = None
        self.told_of_end = False

    def look_for_end(self) -> None:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            self.ended = self.ended or msgspec.msgpack.decode(
                self.path.with_suffix(_END).read_bytes(), type=streams.Ended
            )

    def news(self) -> list[streams.ToClient]:
        found: list[streams.ToClient] = []
        for stream in TO_CLIENT:
            if data := self.rings.streams[stream].read(self.sent[stream], CHUNK_BYTES):
                found.append(streams.Output(self.rank, stream, self.sent[stream], data))
                self.sent[stream] += len(data)
        if self.ended and not found and not self.told_of_end:
            self.told_of_end = True
            found.append(self.ended)
        if not self.ended:
            found += self._ask(0) + (self._ask(TO_MPI) if self.sent[FROM_MPI] else [])
        return found

    def _ask(self, stream: streams.InputStream) -> list[streams.Wanted]:
        ring = self.rings.streams[stream]
        window = WINDOW_BYTES if ring.taken.get() else 1  # More only once the runner has taken some: see `piped_input`.
        if ring.held >= window or (offset := ring.written.get()) == self.asked.get(stream):
            return []
        self.asked[stream] = offset
        return [streams.Wanted(self.rank, offset, stream)]

    def hear(self, message: streams.Taken | streams.Input | streams.Resize) -> None:
        rings = self.rings
        match message:
            case streams.Taken(_, stream, offset) if rings.streams[stream].taken.get() < offset <= self.sent[stream]:
                rings.streams[stream].taken.set(offset)
            case streams.Input(_, offset, data, to) if offset == self.asked.get(to) == rings.streams[to].written.get():
                if data:
                    rings.streams[to].write(data)
                else:
                    rings.input_ended.set(1)
            case streams.Resize(_, rows, columns):
                rings.window_size.set(rows * 2**16 + columns)
        rings.notify()


class _Visit:
    def __init__(self, folder: Path, peer: Peer) -> None:
        self._folder, self._peer = folder, peer
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[int, _Task] = {}
        self._stirred: dict[int, None] = {}
        """The ranks that may have news, in the order of their turns."""
        self._wake = asyncio.Event()
        self._stale, self._finishing = True, False
        self._halves: list[asyncio.Task[None]] = []

    async def run(self) -> None:
        self._halves += [asyncio.create_task(self._speak()), asyncio.create_task(self._listen())]
        try:
            for half in (await asyncio.wait(self._halves, return_when=asyncio.FIRST_COMPLETED))[0]:
                with suppress(asyncio.CancelledError, msgspec.DecodeError):
                    half.result()
        finally:
            self.cancel()

    def cancel(self) -> None:
        for half in self._halves:
            half.cancel()
        for rank in list(self._tasks):
            self._drop(rank)

    def look_again(self) -> None:
        self._stale = True
        self._wake.set()

    async def _speak(self) -> None:
        while True:
            self._wake.clear()
            if self._stale:
                self._scan()
            if self._stirred:
                del self._stirred[rank := next(iter(self._stirred))]
                for message in self._tasks[rank].news():
                    self._stirred[rank] = None
                    await self._peer.send(_encode(message))
                    if rank not in self._tasks:
                        break
                await asyncio.sleep(0)  # A fast task must not keep the link waiting.
            elif self._finishing and not any(task.ended for task in self._tasks.values()):
                self._finishing = False
                await self._peer.send(_encode(streams.Drained()))
            else:
                await self._wake.wait()

    async def _listen(self) -> None:
        while (frame := await self._peer.receive()) is not None:
            message = _decode(frame)
            if isinstance(message, streams.Finish):
                self._finishing = True
                self.look_again()
            elif task := self._tasks.get(message.rank):
                if not isinstance(message, streams.Forget):
                    task.hear(message)
                    self._stir(task)
                elif task.ended:
                    self._forget(task)

    def _scan(self) -> None:
        self._stale = False
        for path in self._folder.glob("*"):
            if path.name.isdigit() and int(path.name) not in self._tasks:
                self._tasks[int(path.name)] = task = _Task(path)
                self._loop.add_reader(task.rings.bell, self._answer_bell, task)
                task.rings.notify()  # The last node manager may have died between a change and the bell.
        for task in self._tasks.values():
            task.look_for_end()
            self._stirred[task.rank] = None

    def _answer_bell(self, task: _Task) -> None:
        task.rings.silence_bell()
        self._stir(task)

    def _stir(self, task: _Task) -> None:
        self._stirred[task.rank] = None
        self._wake.set()

    def _forget(self, task: _Task) -> None:
        self._drop(task.rank)
        _remove(task.path)
        if not self._tasks and os.listdir(self._folder) == [_EMPTIED]:
            shutil.rmtree(self._folder)
        self._wake.set()

    def _drop(self, rank: int) -> None:
        rings = self._tasks.pop(rank).rings
        self._stirred.pop(rank, None)
        self._loop.remove_reader(rings.bell)
        rings.close()


def _give_up_client(path: Path, absence: _Absence) -> None:
    """A client that came and never had anything to pass on leaves an empty input, as any pipe would."""
    rings = _Task(path).rings
    was_empty = absence.has_visited and not rings.streams[0].written.get()
    (rings.input_ended if was_empty else rings.client_gone).set(1)
    rings.notify()
    rings.close()


def _open(*paths: Path) -> list[int]:
    """A FIFO that is open for both reading and writing never blocks, and never finds its other end gone."""
    with ExitStack() as undo:
        opened = []
        for path in paths:
            append = os.O_APPEND if path.name == _EMPTIED else 0
            opened.append(os.open(path, os.O_RDWR | os.O_NONBLOCK | append))
            undo.callback(os.close, opened[-1])
        undo.pop_all()
    return opened


def _remove(path: Path) -> None:
    for suffix in ("", _FOR_RUNNER, _FOR_MANAGER, _END):
        path.with_suffix(suffix).unlink(missing_ok=True)

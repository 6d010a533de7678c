"""The MPI server of one step on one node: the shell round `PmiCore` and libpmix, and their one way to other nodes.

Each runner keeps a lifeline to it for as long as its rank runs. Writes block, which only ever holds up this step.
"""

import errno
import gc
import os
import select
import signal
import socket
import struct
from _thread import allocate_lock
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

import msgspec

from packhorse.model.hostlists import expand
from packhorse.model.protocol import pmi
from packhorse.model.protocol.messages import Start
from packhorse.model.protocol.streams import CHUNK_BYTES
from packhorse.node.pmi import Effect, PmiCore, Reply, Tell
from packhorse.node.posix.pmi.pmix import Pmix, PmixError
from packhorse.system.limits import allow_more_descriptors

KILL = b"k"
"""On a lifeline: the rank has aborted. MPICH would carry on until it is killed."""
DOOMED = b"d"
"""On a lifeline: srun is about to end the step. A new server would not know the rank, and so would blame it."""
_MOST_STRANGERS = 256
_CREDENTIALS = struct.Struct("iII")
_RELEASES = msgspec.msgpack.Decoder(pmi.Release)


def start(order: Start, world: pmi.World, listener: socket.socket, folder: str) -> int:
    """Fork a server from the runner of `order`, and return its pid."""
    return os.fork() or _live(order, world, listener, folder)


def join(address: bytes, rank: int, sockets: list[int]) -> socket.socket:
    """Give the server a rank's sockets for PMI, PMIx and srun. Returns the lifeline."""
    lifeline = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    try:
        lifeline.connect(address)
        if not _is_ours(lifeline):
            raise PermissionError(errno.EACCES, "another user has taken its address")
        socket.send_fds(lifeline, [str(rank).encode()], sockets, socket.MSG_NOSIGNAL)
    except OSError:
        lifeline.close()
        raise
    return lifeline


def _live(order: Start, world: pmi.World, listener: socket.socket, folder: str) -> NoReturn:
    try:
        os.setresuid(*[os.getuid()] * 3)  # With plugins, a runner keeps root as its saved user.
        gc.freeze()  # A socket of the runner's that was collected here would close a descriptor that is ours by then.
        signal.set_wakeup_fd(-1)
        # A signal for the step goes to all its processes, and the ranks may well outlive it.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        for stream in (1, 2):
            os.dup2(0, stream)
        allow_more_descriptors()
        os.closerange(3, listener.fileno())
        os.closerange(listener.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        _Server(order, world, listener, folder).serve()
    finally:
        os._exit(0)


class _Server:
    def __init__(self, order: Start, world: pmi.World, listener: socket.socket, folder: str) -> None:
        assert order.step
        self._order, self._world, self._folder, self._host = order, world, folder, order.step.rank
        self._places = world.places()
        self._node = self._places[self._host]
        self._core = PmiCore(world, self._node)
        self._pmix: Pmix | None = None
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], object]] = {}
        self._lifelines: dict[int, socket.socket] = {}
        self._to_ranks: dict[int, socket.socket] = {}
        self._to_srun: dict[int, socket.socket] = {}
        self._strangers: list[socket.socket] = []
        """Those who have connected to a rank's port, and have yet to name the step."""
        self._inside: set[int] = set()
        self._releases = pmi.Frames(_RELEASES)
        self._fences: dict[tuple[int, ...] | None, deque[Callable[[list[bytes]], None]]] = {}
        self._speaking = allocate_lock()  # libpmix calls from a thread of its own.
        self._watch(listener, partial(self._accept_runner, listener))

    def serve(self) -> None:
        """Until the rank that started it has ended, and no other needs it to finish."""
        while not self._is_done():
            for descriptor, handler in [(each, self._handlers[each]) for each, _ in self._poll.poll()]:
                if self._handlers.get(descriptor) is handler:  # An earlier one may have closed it.
                    handler()
        if self._host in self._inside:
            for lifeline in self._lifelines.values():
                with suppress(OSError):
                    lifeline.send(DOOMED)

    def _is_done(self) -> bool:
        if self._host in self._lifelines or self._host not in self._to_srun:
            return False
        # A rank's end inside MPI ends the step, but srun hears of this one's only once the server has gone.
        return self._host in self._inside or not self._inside.intersection(self._lifelines)

    def tell(self, rank: int, news: pmi.News) -> None:
        if self._world.is_lone:
            return
        with self._speaking, suppress(OSError):  # Its runner has gone, which srun will hear of.
            if isinstance(news, pmi.Entered):
                self._inside.add(rank)
            elif isinstance(news, pmi.Left):
                self._inside.discard(rank)
            self._to_srun[rank].sendall(pmi.frame(news))
            if isinstance(news, pmi.Aborted) and (lifeline := self._lifelines.get(rank)):
                lifeline.send(KILL)

    def fence(self, fence: pmi.Fence, release: Callable[[list[bytes]], None]) -> None:
        if all(self._places[rank] == self._node for rank in fence.ranks or range(len(self._places))):
            release([fence.data])
        else:
            self._fences.setdefault(fence.ranks, deque()).append(release)
            self.tell(self._host, fence)

    def _accept_runner(self, listener: socket.socket) -> None:
        lifeline = listener.accept()[0]
        number, descriptors, _, _ = socket.recv_fds(lifeline, 16, 3) if _is_ours(lifeline) else (b"", [], 0, None)
        if not number:
            lifeline.close()
            return
        rank = int(number)
        to_rank, port, to_srun = (socket.socket(fileno=each) for each in descriptors)
        self._lifelines[rank], self._to_ranks[rank], self._to_srun[rank] = lifeline, to_rank, to_srun
        self._watch(lifeline, partial(self._drop_runner, rank, port))
        self._watch(to_rank, partial(self._hear_rank, rank))
        self._watch(port, partial(self._accept_client, rank, port))
        if rank == self._host:
            self._watch(to_srun, partial(self._hear_srun, to_srun))

    def _drop_runner(self, rank: int, port: socket.socket) -> None:
        self._close(self._lifelines.pop(rank), port)

    def _hear_srun(self, source: socket.socket) -> None:
        for release in self._releases.feed(self._receive(source)):
            self._fences[release.ranks].popleft()(release.data)

    # The ranks' descriptors.

    def _hear_rank(self, rank: int) -> None:
        self._perform(self._core.feed(rank, self._receive(self._to_ranks[rank])))

    def _perform(self, effects: list[Effect]) -> None:
        for effect in effects:
            match effect:
                case Reply(rank, data):
                    with suppress(OSError):
                        self._to_ranks[rank].sendall(data)
                case Tell(rank, news):
                    self.tell(rank, news)
                case pmi.Fence():
                    self.fence(effect, lambda data: self._perform(self._core.release(data)))

    # The ranks' ports.

    def _accept_client(self, rank: int, port: socket.socket) -> None:
        with suppress(BlockingIOError, ConnectionError):
            client = port.accept()[0]
            if len(self._strangers) > _MOST_STRANGERS + len(self._lifelines):
                self._close(self._strangers.pop(0))
            self._strangers.append(client)
            self._watch(client, partial(self._greet_client, rank, client))

    def _greet_client(self, rank: int, client: socket.socket) -> None:
        self._strangers.remove(client)
        greeting = self._receive(client)
        if self._world.name.encode() in greeting:
            self._join_to_library(rank, client, greeting)
        elif self._world.is_lone and greeting == f"cmd=initack pmiid={self._world.lone_id}\n".encode():
            core = PmiCore(pmi.World(pmi.Offer(os.urandom(16).hex()), self._world.blocks), 0)
            self._watch(client, lambda: self._answer_alone(client, core, core.feed(0, self._receive(client))))
            self._answer_alone(client, core, core.feed(0, greeting))
        else:
            self._close(client)

    def _answer_alone(self, client: socket.socket, core: PmiCore, effects: list[Effect]) -> None:
        """For a program that is a world of its own."""
        for effect in effects:
            match effect:
                case Reply(_, data):
                    with suppress(OSError):
                        client.sendall(data)
                case pmi.Fence(_, data):
                    self._answer_alone(client, core, core.release([data]))
                case Tell(_, pmi.Aborted()):
                    self._close(client)

    def _join_to_library(self, rank: int, client: socket.socket, greeting: bytes) -> None:
        """libpmix cannot take over a port that is already in the ranks' variables, so its traffic is relayed."""
        try:
            if self._pmix is None:
                nodes = expand(self._order.slurm["SLURM_STEP_NODELIST"])
                self._pmix = Pmix(self._world, nodes, self._node, self._folder, self)
        except PmixError as error:
            self.tell(rank, pmi.Aborted(1, str(error)))
            if self._world.is_lone:  # Turned away, Open MPI 5 runs as a world of one.
                self._close(client)
            else:
                self._watch(client, partial(self._receive, client))
            return
        library = socket.socket()
        library.connect(("127.0.0.1", self._pmix.port))
        library.sendall(greeting)
        for source, sink in ((client, library), (library, client)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._watch(source, partial(self._relay, source, sink))

    def _relay(self, source: socket.socket, sink: socket.socket) -> None:
        if data := self._receive(source):
            with suppress(OSError):
                sink.sendall(data)
        else:
            self._close(sink)

    def _receive(self, source: socket.socket) -> bytes:
        """At its end, the socket is closed."""
        with suppress(ConnectionError):
            if data := source.recv(CHUNK_BYTES):
                return data
        self._close(source)
        return b""

    def _watch(self, source: socket.socket, handler: Callable[[], object]) -> None:
        self._handlers[source.fileno()] = handler
        self._poll.register(source, select.POLLIN)

    def _close(self, *sockets: socket.socket) -> None:
        for each in sockets:
            if self._handlers.pop(each.fileno(), None):
                self._poll.unregister(each)
            each.close()


def _is_ours(peer: socket.socket) -> bool:
    _, uid, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(uid == os.getuid())

"""The user's end of X11 forwarding. It fetches a job's X clients through the head, and listens on nothing."""

import os
import select
import signal
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from typing import NamedTuple

from packhorse.client.calls import Client
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.client.wire.websocket import WebSocket
from packhorse.client.x11.display import Display
from packhorse.model import api
from packhorse.model.errors import NotAllowed, NotFound, PackhorseError, Unauthenticated
from packhorse.model.protocol import x11
from packhorse.model.protocol.messages import DisplayRelay
from packhorse.model.spec.states import JobState
from packhorse.system.limits import allow_more_descriptors

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1
_ABANDON_SECONDS = 24 * 3600
"""A head that has been away for this long is taken to be gone for good."""
_ON_NODES = [JobState.RUNNING, JobState.FINISHING, JobState.CANCELING]


class Place(NamedTuple):
    job_id: int
    node: str
    requeues: int = 0
    """A splice reaches only the life of the job in which it was made."""


class Relay:
    """Shows a job's X clients on a display. Its threads never keep the process alive."""

    def __init__(self, client: Client, display: Display, name: str = "") -> None:
        """`name` is that of a step's own relay."""
        self._client, self._display, self._name = client, display, name
        self._home = Home() if isinstance(client.endpoint, LocalEndpoint) else None
        self._left: dict[Place, threading.Event] = {}
        """Set when the job has left the node."""
        self._fetching: set[bytes] = set()
        """A node repeats the name of an X client until it is fetched, which on a busy head takes a while."""

    def cover(self, places: Iterable[Place]) -> None:
        """Serve these from now on. X clients that are connected elsewhere stay so."""
        wanted = set(places)
        for place in self._left.keys() - wanted:
            self._left.pop(place).set()
        for place in wanted - self._left.keys():
            self._left[place] = left = threading.Event()
            threading.Thread(target=self._attend, args=[place, left], daemon=True).start()

    def cover_step(self, job_id: int, step: api.StepInfo) -> None:
        self.cover(Place(job_id, task.node) for task in step.tasks)

    def follow(self, job_id: int, *, array: bool = False) -> None:
        """Serve a job, or all of its array, wherever it runs. Returns when it has ended or is out of reach."""
        pause, heard = _FIRST_PAUSE_SECONDS, time.monotonic()
        while time.monotonic() - heard < _ABANDON_SECONDS:
            try:
                if not (jobs := self._live_elements(job_id, pause) if array else self._live_job(job_id, pause)):
                    break
                self.cover(Place(job.id, node, job.requeue_count) for job in jobs for node in job.allocation)
                heard = time.monotonic()
            except (NotFound, NotAllowed, Unauthenticated):
                break
            except PackhorseError:
                # `packhorse down` leaves no process behind.
                if self._home and (os.path.exists(self._home.stopped) or not os.path.isdir(self._home.state)):
                    break
                time.sleep(pause)
            pause = min(pause * 1.3, _LONGEST_PAUSE_SECONDS)
        self.cover(())

    def _live_job(self, job_id: int, pause: float) -> list[api.JobInfo]:
        job = self._client.job(job_id, wait=pause)
        return [] if job.state.ended else [job]

    def _live_elements(self, array_id: int, pause: float) -> list[api.JobInfo]:
        """The elements on nodes, or else any one. Thousands may be waiting."""
        time.sleep(pause)
        if running := list(self._client.jobs(api.JobFilter(array=array_id, state=_ON_NODES))):
            return running
        live = [state for state in JobState if not state.ended]
        waiting = next(self._client.jobs(api.JobFilter(array=array_id, state=live, limit=1)), None)
        return [waiting] if waiting else []

    def _attend(self, place: Place, left: threading.Event) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while not left.is_set():
            with suppress(OSError, PackhorseError), closing(self._splice(place)) as splice:
                poll = select.poll()
                poll.register(splice, select.POLLIN)
                while not left.is_set():
                    if poll.poll(_LONGEST_PAUSE_SECONDS * 1000):
                        for visitor in set(splice.receive()) - self._fetching:
                            self._fetching.add(visitor)
                            threading.Thread(target=self._fetch, args=[place, visitor], daemon=True).start()
                    pause = _FIRST_PAUSE_SECONDS
            left.wait(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)

    def _splice(self, place: Place, visitor: bytes = b"") -> WebSocket:
        return self._client.splice(place.job_id, place.node, DisplayRelay(self._name, visitor.decode()))

    def _fetch(self, place: Place, visitor: bytes) -> None:
        with suppress(OSError, ValueError, PackhorseError), closing(self._splice(place, visitor)) as splice:
            self._show(splice)
        self._fetching.discard(visitor)

    def _show(self, splice: WebSocket) -> None:
        while not (frames := splice.receive()):
            pass
        greeting = x11.Greeting.parse(frames[0])
        try:
            server = self._display.connect(greeting)
        except OSError as error:
            where = f"{self._display.name} on {os.uname().nodename}"
            splice.send(greeting.refusal(f"the X11 display {where} has gone: {error.strerror or error}."))
            return
        with server:
            server.sendall(b"".join(frames[1:]))
            _join(splice, server)


def leave_behind(client: Client, display: Display, job_id: int, *, array: bool = False) -> None:
    """Forks a relay that stays until the job has ended, whatever becomes of this process and its terminal."""
    client.close()
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            # With no patience of its own, so that it does not press a head that is away.
            relay = Relay(Client(client.endpoint, retry_seconds=0), display)
            _let_go()
            relay.follow(job_id, array=array)
    finally:
        os._exit(0)


def _let_go() -> None:
    """Whoever reads the command's output must see its end, and its folder must be free to unmount."""
    null = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(null, stream)
    # Each is replaced rather than closed, since the object that owned it may yet close its number.
    for name in os.listdir("/proc/self/fd"):
        if int(name) not in (0, 1, 2, null):
            os.dup2(null, int(name))
    os.chdir("/")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    allow_more_descriptors()  # Each node and each X client takes some.


def _join(splice: WebSocket, server: socket.socket) -> None:
    """Blocking cannot deadlock, since X servers and clients both read while they wait to write."""
    poll = select.poll()
    for source in (splice, server):
        poll.register(source, select.POLLIN)
    while True:
        ready = dict(poll.poll())
        if splice.fileno() in ready:
            server.sendall(b"".join(splice.receive()))
        if server.fileno() in ready:
            if not (data := server.recv(x11.CHUNK_BYTES)):
                return
            splice.send(data)

"""The node's end of X11 forwarding: a display for each job that asked, and a way from it to the relay."""

import asyncio
import hashlib
import hmac
import logging
import os
import secrets
import socket
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from packhorse.model import text
from packhorse.model.protocol import x11
from packhorse.model.protocol.messages import DisplayRelay, OpenSplice, Start
from packhorse.node.background import spawn
from packhorse.node.executor import Peer
from packhorse.node.posix import readable
from packhorse.node.posix.graphics import display_ports
from packhorse.node.posix.graphics.display_ports import ForwardedDisplay

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 20
"""How long an X client waits for the relay to come. It waits three times as long for one that is there, but slow."""
_GREETING_SECONDS = 10
_MOST_STRANGERS = 128
"""Connections to one display that have yet to show its cookie. Any user can make them, and each costs a descriptor."""
_UNSERVED = (
    "no client serves the X11 display of job {}. Its relay has gone, or the job was not submitted with --x11 "
    "by sbatch, srun, salloc or packhorse run."
)


class _Key(Struct, frozen=True):
    job_id: int
    job_generation: str
    relay: str

    @classmethod
    def of(cls, order: Start) -> "_Key":
        relay = order.job_env.get(x11.RELAY_VARIABLE) if order.attached else None
        return cls(order.job_id, order.job_generation, relay or "")


class _Display(Struct):
    offered: ForwardedDisplay
    listener: socket.socket | None = None
    strangers: dict[asyncio.Task[None], None] = {}
    """The oldest first."""


class _Visitor(Struct):
    """An X client that has shown the cookie, and waits to be fetched."""

    key: _Key
    connection: socket.socket
    greeting: x11.Greeting
    fetched: asyncio.Event


class Displays:
    def __init__(self, folder: Path, patience: float = PATIENCE_SECONDS) -> None:
        """Every user must be able to reach `folder`, and none to write to it."""
        self._folder, self._patience = folder.absolute(), patience
        self._loop = asyncio.get_running_loop()
        self._displays: dict[_Key, _Display] = {}
        self._work: dict[str, _Key] = {}
        self._visitors: dict[str, _Visitor] = {}
        self._relays: dict[_Key, list[asyncio.Queue[str]]] = {}
        """The visitors that each relay has yet to be told of. A splice may linger after the next has come."""

    def open(self, order: Start, uid: int) -> ForwardedDisplay:
        if (key := _Key.of(order)) not in self._displays:
            self._folder.mkdir(exist_ok=True)
            self._folder.chmod(0o711)
            # MPICH gives all ranks the first node's XAUTHORITY, so the name and the cookie are alike on all nodes.
            path = self._folder / (x11.AUTHORITY_PREFIX + hashlib.sha256(repr(key).encode()).hexdigest()[:24])
            cookie = hmac.digest((order.token or secrets.token_hex()).encode(), repr(key).encode(), "sha256")[:16]
            listener = display_ports.listen(0, uid)
            offered = ForwardedDisplay(listener.getsockname()[1], text.escape(str(path)), cookie)
            self._displays[key] = _Display(offered, listener)
            self._work[order.work_id] = key  # If the file cannot be written, `release` undoes the rest.
            self._watch(key)
            path.unlink(missing_ok=True)
            readable.write(str(path), x11.Authority(x11.WILD, b"", b"", x11.COOKIE_SCHEME, cookie).encode(), 0o600, uid)
        self._work[order.work_id] = key
        return self._displays[key].offered

    def adopt(self, order: Start, offered: ForwardedDisplay, uid: int) -> None:
        self._work[order.work_id] = key = _Key.of(order)
        if key not in self._displays:
            self._displays[key] = display = _Display(offered)
            try:
                display.listener = display_ports.listen(offered.port, uid)
            except OSError as error:
                log.error("cannot reopen the X11 display of job %d: %s", order.job_id, error)
            self._watch(key)

    def remove_unadopted(self) -> None:
        kept = {display.offered.authority for display in self._displays.values()}
        with suppress(FileNotFoundError):
            for path in self._folder.iterdir():
                if text.escape(str(path)) not in kept:
                    path.unlink()

    def release(self, work_id: str) -> None:
        key = self._work.pop(work_id, None)
        if key and key not in self._work.values():
            display = self._displays.pop(key)
            if display.listener:
                self._loop.remove_reader(display.listener.fileno())
                display.listener.close()
            with suppress(OSError):
                os.unlink(text.to_bytes(display.offered.authority))

    async def serve(self, request: OpenSplice, purpose: DisplayRelay, peer: Peer) -> None:
        key = _Key(request.job_id, request.job_generation, purpose.relay)
        if not purpose.visitor:
            await self._announce(key, peer)
        elif (visitor := self._visitors.get(purpose.visitor)) and visitor.key == key:
            del self._visitors[purpose.visitor]
            visitor.fetched.set()
            with visitor.connection as connection:
                await peer.send(visitor.greeting.showing(b""))
                await _until_either_ends(self._upload(connection, peer), self._download(peer, connection))

    async def _announce(self, key: _Key, peer: Peer) -> None:
        self._relays.setdefault(key, []).append(untold := asyncio.Queue[str]())
        for name, visitor in self._visitors.items():
            if visitor.key == key:
                untold.put_nowait(name)

        async def tell() -> None:
            while True:
                await peer.send((await untold.get()).encode())

        try:
            await _until_either_ends(tell(), peer.receive())
        finally:
            self._relays[key].remove(untold)
            if not self._relays[key]:
                del self._relays[key]

    def _watch(self, key: _Key) -> None:
        if (display := self._displays.get(key)) and display.listener:
            self._loop.add_reader(display.listener.fileno(), self._accept, key, display, display.listener)

    def _accept(self, key: _Key, display: _Display, listener: socket.socket) -> None:
        try:
            connection = listener.accept()[0]
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # There is no descriptor to spare, and trying again at once would spin.
            self._loop.remove_reader(listener.fileno())
            self._loop.call_later(1, self._watch, key)
            return
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if len(display.strangers) >= _MOST_STRANGERS:
            del display.strangers[oldest := next(iter(display.strangers))]
            oldest.cancel()
        display.strangers[spawn(self._receive(key, display, connection))] = None

    async def _receive(self, key: _Key, display: _Display, connection: socket.socket) -> None:
        fetched = asyncio.Event()
        try:
            with suppress(OSError, ValueError):
                greeting, cookie = await self._hear_greeting(display, connection)
                reason = "this X11 display belongs to a job, and that is not its cookie."
                if hmac.compare_digest(cookie, display.offered.cookie):
                    await self._await_relay(_Visitor(key, connection, greeting, fetched))
                    reason = _UNSERVED.format(key.job_id)
                if not fetched.is_set():
                    connection.send(greeting.refusal(reason))
        finally:
            if not fetched.is_set():
                connection.close()

    async def _hear_greeting(self, display: _Display, connection: socket.socket) -> tuple[x11.Greeting, bytes]:
        try:
            async with asyncio.timeout(_GREETING_SECONDS):
                greeting = x11.Greeting.parse(await self._read(connection, x11.GREETING_BYTES))
                return greeting, greeting.cookie_in(await self._read(connection, greeting.remaining_bytes))
        finally:
            if reception := asyncio.current_task():
                display.strangers.pop(reception, None)

    async def _await_relay(self, visitor: _Visitor) -> None:
        self._visitors[name := secrets.token_hex(8)] = visitor
        since = self._loop.time()
        try:
            while not visitor.fetched.is_set():
                relays = self._relays.get(visitor.key, ())
                if self._loop.time() - since >= self._patience * (3 if relays else 1):
                    return
                for untold in relays:
                    untold.put_nowait(name)
                with suppress(TimeoutError):  # The relay's splice for it may break before it gets here.
                    await asyncio.wait_for(visitor.fetched.wait(), self._patience / 4)
        finally:
            self._visitors.pop(name, None)

    async def _read(self, connection: socket.socket, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await self._loop.sock_recv(connection, size - len(data))):
                raise ConnectionResetError
            data += more
        return data

    async def _upload(self, connection: socket.socket, peer: Peer) -> None:
        while data := await self._loop.sock_recv(connection, x11.CHUNK_BYTES):
            await peer.send(data)
            await asyncio.sleep(0)  # A fast client must not keep the link waiting.

    async def _download(self, peer: Peer, connection: socket.socket) -> None:
        while (data := await peer.receive()) is not None:
            await self._loop.sock_sendall(connection, data)


async def _until_either_ends(*work: Coroutine[Any, Any, object]) -> None:
    halves = [asyncio.create_task(half) for half in work]
    try:
        await asyncio.wait(halves, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for half in halves:
            half.cancel()
        await asyncio.gather(*halves, return_exceptions=True)  # They must let go of the socket before it is closed.

"""The broker's process: it submits a service session's job, and does what the core says until the job has ended."""

import asyncio
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from typing import NoReturn, cast

from msgspec import ValidationError, msgpack
from msgspec.structs import replace

from packhorse.client import discovery
from packhorse.client.calls import Client
from packhorse.model import api
from packhorse.model.errors import InvalidRequest, PackhorseError, Unavailable
from packhorse.soa import events, messages, wire
from packhorse.soa.core import CLIENT_GONE, Broker
from packhorse.soa.head_client import HeadClient, stop_job, warn
from packhorse.soa.messages import TICKET_VARIABLE, Opening, Plan, from_line, to_line
from packhorse.system.limits import allow_more_descriptors

if sys.platform == "win32":
    import asyncio as event_loop
else:
    import uvloop as event_loop

TICK_SECONDS = 0.2
LAST_WAIT_SECONDS = 60

_DECODER = msgpack.Decoder(messages.ToBroker)
_RECEIVED = memoryview(bytearray(2**18))
"""All connections read into this. The event loop would otherwise allocate as much for each small message."""


class Shell:
    def __init__(self, plan: Plan, client: Client, job_id: int) -> None:
        self.connections, self.peers = dict[int, "Connection"](), count()
        self.attached: Connection | None = None
        self._context = wire.tls_context(plan.ticket.credentials, broker=True)
        self._client, self._job_id, self._parent = client, job_id, os.getppid()
        self._core = Broker(job_id, plan.policy, time.monotonic())

    async def serve(self, listener: socket.socket) -> NoReturn:
        loop = asyncio.get_running_loop()
        self._head = HeadClient(self._client, self._job_id, lambda event: loop.call_soon_threadsafe(self.tell, event))
        self._end: asyncio.Future[events.End] = loop.create_future()
        server = await loop.create_server(
            lambda: Connection(self),
            sock=listener,
            backlog=socket.SOMAXCONN,
            ssl=self._context,
            ssl_handshake_timeout=wire.HANDSHAKE_SECONDS,
        )
        threading.Thread(target=self._head.run, daemon=True).start()
        while not self._end.done():
            await asyncio.wait([self._end], timeout=TICK_SECONDS)
            # A fork of the client may keep its connection open.
            if self.attached and os.getppid() != self._parent:
                self.attached.transport.abort()
            self.tell(events.Tick())
        end = self._end.result()
        # The job first, as a host that finds no broker would cancel it.
        ending = await asyncio.to_thread(stop_job, self._client, self._job_id, end.reason, failed=end.failed)
        server.close()
        for connection in list(self.connections.values()):
            if connection is not self.attached:  # The client hangs up itself, when it has read why.
                connection.transport.abort()
        if ending:
            with suppress(PackhorseError):
                await asyncio.to_thread(self._client.wait, self._job_id, LAST_WAIT_SECONDS)
        os._exit(0)  # The head client's thread has no more use, and must not find its loop closed.

    def tell(self, event: events.Event) -> None:
        for effect in self._core.handle(event, time.monotonic()):
            match effect:
                case events.Send(peer, message) if connection := self.connections.get(peer):
                    connection.send(message)
                case events.HangUp(peer) if connection := self.connections.get(peer):
                    connection.transport.abort()
                case events.Resize() | events.Retire() | events.Exclude():
                    self._head.orders.put(effect)
                case events.Warn(text):
                    warn(self._job_id, text)
                case events.End():
                    self._end.set_result(effect)


class Connection(asyncio.BufferedProtocol):
    """A holder of the session's key. A host's output goes no faster than the client takes it, as through a pipe."""

    def __init__(self, shell: Shell) -> None:
        self._shell, self._peer, self._buffer = shell, next(shell.peers), bytearray()
        self._is_full = False
        self._paused_hosts: set[asyncio.Transport] = set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._shell.connections[self._peer] = self
        wire.tune(transport.get_extra_info("socket"))

    def send(self, message: messages.FromBroker) -> None:
        for piece in wire.framed(message):
            if not self.transport.is_closing():
                self.transport.write(piece)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _RECEIVED

    def buffer_updated(self, nbytes: int) -> None:
        self._buffer += _RECEIVED[:nbytes]
        try:
            heard = wire.unframed(self._buffer, _DECODER)
        except wire.Stranger:
            self.transport.abort()
            return
        for message in heard:
            if isinstance(message, messages.Attach):
                self._shell.attached = self
            elif isinstance(message, messages.Output) and (client := self._shell.attached) and client._is_full:
                self.transport.pause_reading()
                client._paused_hosts.add(self.transport)
            self._shell.tell(events.Heard(self._peer, message))

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        while self._paused_hosts:
            if not (host := self._paused_hosts.pop()).is_closing():
                host.resume_reading()

    def connection_lost(self, _error: Exception | None) -> None:
        if self._shell.attached is self:
            self._shell.attached = None
        self.resume_writing()
        del self._shell.connections[self._peer]
        self._shell.tell(events.Left(self._peer))


def _read_plan(line: str) -> Plan:
    try:
        return from_line(line, Plan)
    except ValidationError as error:  # Nothing has checked the caller's JobSpec yet.
        raise InvalidRequest(f"{error}.".replace("$.", "")) from None


def _listen(address: str) -> socket.socket:
    allow_more_descriptors()
    try:
        return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        raise Unavailable(f"The broker cannot listen on {address}: {error.strerror}.") from None


def _submit(client: Client, plan: Plan, port: int) -> int:
    ticket = to_line(replace(plan.ticket, port=port))
    task = replace(plan.task, env=plan.task.env | {TICKET_VARIABLE: ticket})
    return client.create_job(api.NewJob(spec=replace(plan.job, target_resources=1), tasks=[task])).job_id


def _answer(opening: Opening) -> bool:
    """Whether the client is still waiting to hear. Ctrl-C may have ended that."""
    try:
        os.write(sys.stdout.fileno(), f"{to_line(opening)}\n".encode())
    except OSError:
        return False
    return True


def main() -> None:
    if not (line := sys.stdin.readline()):
        return
    try:
        plan = _read_plan(line)
        client, listener = Client(discovery.find(plan.scheduler, plan.token)), _listen(plan.ticket.address)
        port = listener.getsockname()[1]
        job_id = _submit(client, plan, port)
    except PackhorseError as error:
        _answer(Opening(status=error.status, error=str(error)))
    else:
        if _answer(Opening(job_id=job_id, port=port)):
            event_loop.run(Shell(plan, client, job_id).serve(listener))
        else:
            stop_job(client, job_id, CLIENT_GONE)


if __name__ == "__main__":
    main()

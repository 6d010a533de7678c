"""The broker's process: it submits a service session's job, and does what the core says until the job has ended."""

import asyncio
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from typing import cast

from msgspec import ValidationError
from msgspec.structs import replace

from packhorse.client import discovery
from packhorse.client.calls import Client
from packhorse.model import api
from packhorse.model.errors import InvalidRequest, PackhorseError, Unavailable
from packhorse.soa import events
from packhorse.soa.core import CLIENT_GONE, Broker
from packhorse.soa.head_client import HeadClient, stop_job, warn
from packhorse.soa.messages import TICKET_VARIABLE, Attach, FromBroker, Opening, Plan, from_line, to_line
from packhorse.soa.wire import INTRODUCTION_SECONDS, Stranger, Wire, tls_context, tune

TICK_SECONDS = 0.2
LAST_WAIT_SECONDS = 60


class Shell:
    def __init__(self, plan: Plan, client: Client, job_id: int) -> None:
        self.context = tls_context(plan.ticket.credentials, broker=True)
        self.connections, self.peers = dict[int, "Connection"](), count()
        self.client_peer: int | None = None
        self._client, self._job_id, self._parent = client, job_id, os.getppid()
        self._core = Broker(job_id, plan.policy, time.monotonic())
        self._loop = asyncio.get_running_loop()
        self._head = HeadClient(client, job_id, lambda event: self._loop.call_soon_threadsafe(self.tell, event))
        self._end: asyncio.Future[events.End] = self._loop.create_future()

    async def serve(self, listener: socket.socket) -> None:
        server = await self._loop.create_server(lambda: Connection(self), sock=listener, backlog=socket.SOMAXCONN)
        threading.Thread(target=self._head.run, daemon=True).start()
        while not self._end.done():
            await asyncio.wait([self._end], timeout=TICK_SECONDS)
            # A fork of the client may keep its connection open.
            if self.client_peer in self.connections and os.getppid() != self._parent:
                self.connections[self.client_peer].transport.abort()
            self.tell(events.Tick())
        end = self._end.result()
        # The job first, as a host that finds no broker would cancel it.
        ending = await asyncio.to_thread(stop_job, self._client, self._job_id, end.reason, failed=end.failed)
        server.close()
        for connection in self.connections.values():
            connection.transport.close()
        if ending:
            with suppress(PackhorseError):
                await asyncio.to_thread(self._client.wait, self._job_id, LAST_WAIT_SECONDS)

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


class Connection(asyncio.Protocol):
    def __init__(self, shell: Shell) -> None:
        self._shell, self._peer, self._wire = shell, next(shell.peers), Wire(shell.context)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._shell.connections[self._peer] = self
        self._probation = asyncio.get_running_loop().call_later(INTRODUCTION_SECONDS, self.transport.abort)
        tune(transport.get_extra_info("socket"))

    def send(self, message: FromBroker) -> None:
        for piece in self._wire.seal(message):
            if self.transport.is_closing():
                return
            self.transport.write(piece)

    def data_received(self, data: bytes) -> None:
        try:
            if not self._wire.established:
                self.transport.write(self._wire.shake_hands(data))
                data = b""
            messages = self._wire.feed(data) if self._wire.established else []
        except Stranger:
            self.transport.abort()
            return
        for message in messages:
            self._probation.cancel()
            if isinstance(message, Attach):
                self._shell.client_peer = self._peer
            self._shell.tell(events.Heard(self._peer, message))

    def connection_lost(self, _error: Exception | None) -> None:
        self._probation.cancel()
        del self._shell.connections[self._peer]
        self._shell.tell(events.Left(self._peer))


def _read_plan(line: str) -> Plan:
    try:
        return from_line(line, Plan)
    except ValidationError as error:  # Nothing has checked the caller's JobSpec yet.
        raise InvalidRequest(f"{error}.".replace("$.", "")) from None


def _listen(address: str) -> socket.socket:
    if sys.platform != "win32":  # Each host takes a descriptor.
        import resource

        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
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


async def _serve(plan: Plan, client: Client, job_id: int, listener: socket.socket) -> None:
    await Shell(plan, client, job_id).serve(listener)
    os._exit(0)  # The head client's thread has no more use, and must not find its loop closed.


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
            asyncio.run(_serve(plan, client, job_id, listener))
        else:
            stop_job(client, job_id, CLIENT_GONE)


if __name__ == "__main__":
    main()

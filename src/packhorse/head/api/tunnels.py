"""Joins a WebSocket from a job's owner to one that a node of the job opens for it, so clients never dial nodes.

The client's first frame is its Purpose. The head passes every later frame on unread and keeps nothing, so both ends
must expect the splice to break, and the client to ask for another.
"""

import asyncio
import secrets
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import WSMsgType, web
from msgspec import Struct

from packhorse.head.api.routing import PREFIX, job_record
from packhorse.head.auth import permissions
from packhorse.head.context import HeadContext
from packhorse.head.nodes.links import accept, speaks_for
from packhorse.model.errors import NotFound, Unavailable, WrongState
from packhorse.model.protocol.messages import MAX_SPLICE_FRAME, OpenSplice, Purpose
from packhorse.system import turns

CLIENT_PATH = PREFIX + "/jobs/{job_id:[0-9]{1,15}}/nodes/{node}/splice"
NODE_PATH = "/link/splices/{splice}"

_PATIENCE_SECONDS = 30
"""For the node's end. A wide job's TLS handshakes all come at once, and giving up on one only brings two more."""
_LINK_CHECK_SECONDS = 5


class _Offer(Struct):
    node: str
    socket: asyncio.Future[web.WebSocketResponse]
    over: asyncio.Event


class Splices:
    def __init__(self, context: HeadContext) -> None:
        self._context = context
        self._offers: dict[str, _Offer] = {}

    async def serve_client(self, request: web.Request) -> web.WebSocketResponse:
        head, node = self._context.head, request.match_info["node"]
        caller = await self._context.callers.identify(request)
        job = job_record(self._context, int(request.match_info["job_id"]))  # An ended job's output is still there.
        permissions.authorise(caller, permissions.Access.OWN_JOB, job)
        if node not in job.used_nodes:
            raise NotFound(f"Job {job.id} has not run on {node[:100]!a}.")
        if not head.is_reachable(node):
            raise WrongState(f"{node} is unreachable.")
        if (link := self._context.links.to(node)) is None:
            raise Unavailable(f"{node} is not connected.")
        client = await accept(request, MAX_SPLICE_FRAME)
        name, offer = secrets.token_hex(16), _Offer(node, asyncio.Future(), asyncio.Event())
        self._offers[name] = offer
        pumps: list[asyncio.Task[None]] = []

        async def await_any(*awaited: asyncio.Future[Any]) -> None:
            """A node that is cut off closes nothing, and only the loss of its link shows that it has gone."""
            while head.links.get(node) is link and not any(each.done() for each in awaited):
                await asyncio.wait(awaited, timeout=_LINK_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED)

        try:
            with suppress(TimeoutError, msgspec.DecodeError):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    link.request(OpenSplice(name, job.id, job.generation, await _purpose(client)))
                    await await_any(offer.socket)
                if offer.socket.done():
                    other = offer.socket.result()
                    both_ways = (client, other), (other, client)
                    pumps += [asyncio.create_task(turns.aside(_pump, *ends)) for ends in both_ways]
                    await await_any(*pumps)
        finally:
            self._offers.pop(name, None)
            for pump in pumps:
                pump.cancel()
            offer.over.set()
            _hang_up(request)
        return client

    async def serve_node(self, request: web.Request) -> web.WebSocketResponse:
        name = request.match_info["splice"]
        caller, offer = await self._context.links.admit(request), self._offers.get(name)
        if offer is None or not speaks_for(caller, offer.node):
            raise web.HTTPNotFound
        del self._offers[name]
        socket = await accept(request, MAX_SPLICE_FRAME)
        try:
            offer.socket.set_result(socket)
            await offer.over.wait()
        finally:
            _hang_up(request)
        return socket


async def _purpose(client: web.WebSocketResponse) -> Purpose:
    frame = await client.receive()
    return msgspec.msgpack.decode(frame.data if frame.type is WSMsgType.BINARY else b"", type=Purpose)


async def _pump(source: web.WebSocketResponse, sink: web.WebSocketResponse) -> None:
    """Pass frames on one at a time, so that a slow reader slows the writer."""
    with suppress(ConnectionError):
        while (frame := await source.receive()).type is WSMsgType.BINARY:
            await sink.send_bytes(frame.data)
            await turns.pause()


def _hang_up(request: web.Request) -> None:
    """The closing handshake would wait for an end that may be frozen or gone."""
    if request.transport:
        request.transport.close()

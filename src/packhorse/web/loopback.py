"""Plain HTTP on loopback, for a personal cluster. Every user of the machine can connect there, but only one is served.

Browsers send a host's cookies to all of its ports, so another user's server on 127.0.0.1 could learn the session's.
That gains them nothing, because the kernel says whose socket is at the other end of each connection.
"""

import asyncio
import os
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web

from packhorse.model.errors import WrongState
from packhorse.model.values import MAX_REQUEST_BYTES

HOST = "127.0.0.1"
_ESTABLISHED = "01"


class Loopback:
    def __init__(self, serve: Callable[[web.Request], Awaitable[web.StreamResponse]]) -> None:
        self._serve = serve
        self._runner: web.AppRunner | None = None
        self._lock = asyncio.Lock()
        self._admitted: set[asyncio.BaseTransport] = set()

    async def open(self, port: int) -> int:
        """Returns the port. With 0, one that is open already will do."""
        async with self._lock:
            if self._runner is None:
                application = web.Application(client_max_size=MAX_REQUEST_BYTES)
                application.router.add_route("*", "/{path:(?s:.*)}", self._admit)
                self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.05)
                await self._runner.setup()
            if not any(port in (0, address[1]) for address in self._runner.addresses):
                try:
                    listener = socket.create_server((HOST, port))
                except OSError as error:
                    raise WrongState(f"Cannot listen on {HOST}:{port}: {os.strerror(error.errno or 0)}.") from None
                await web.SockSite(self._runner, listener).start()
            return port or int(self._runner.addresses[-1][1])

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()

    async def _admit(self, request: web.Request) -> web.StreamResponse:
        # Any other name is that of a site which has pointed its own DNS here.
        if request.headers.get("Host", "").partition(":")[0].lower() not in (HOST, "localhost"):
            raise web.HTTPMisdirectedRequest(text=f"This console answers only to {HOST} and localhost.")
        transport = request.transport
        if transport not in self._admitted:
            ends = request.get_extra_info("peername"), request.get_extra_info("sockname")
            if not (transport and all(ends) and await asyncio.to_thread(_owner, *ends) in (os.getuid(), 0)):
                raise web.HTTPForbidden(text="A personal cluster serves only its owner.")
            self._admitted = {each for each in self._admitted if not each.is_closing()} | {transport}
        return await self._serve(request)


def _owner(peer: tuple[str, int], own: tuple[str, int]) -> int | None:
    """The uid of the socket at `peer`. One that has been closed is listed as root's, so it must be established."""
    for table, prefix in (("tcp", b""), ("tcp6", bytes(10) + b"\xff\xff")):
        wanted = [_as_listed(prefix + socket.inet_aton(host), port) for host, port in (peer, own)]
        with suppress(OSError), open(f"/proc/net/{table}") as lines:
            for words in map(str.split, lines):
                if words[1:4] == [*wanted, _ESTABLISHED] and words[9] != "0":
                    return int(words[7])
    return None


def _as_listed(address: bytes, port: int) -> str:
    words = (int.from_bytes(address[at : at + 4], sys.byteorder) for at in range(0, len(address), 4))
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"

"""One request as its handler sees it, and the list of those handlers."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aiohttp import web
from msgspec import Struct

from packhorse.head.api.routing import Call
from packhorse.hpcpack.credentials import names_account
from packhorse.hpcpack.rest.replies import Reply
from packhorse.system.turns import on_thread

Answer = TypeVar("Answer")
Handler = Callable[..., Awaitable[Reply | web.Response | None]]
SomeHandler = TypeVar("SomeHandler", bound=Handler)

_SMALL_BODY_BYTES = 2**14


class Exchange(Call):
    query: dict[str, str]
    """By name, in lower case."""
    body: bytes
    login: str
    """The name that the client gave for the account that acts."""
    states_version: bool

    async def read(self, parse: Callable[[bytes], Answer]) -> Answer:
        return parse(self.body) if len(self.body) <= _SMALL_BODY_BYTES else await on_thread(parse, self.body)

    def spelled(self, account: str) -> str:
        """Clients find their own jobs by comparing Owner with their login, which often has a domain."""
        return self.login if account == self.caller.name and names_account(self.login, account) else account


class Endpoint(Struct):
    method: str
    path: str
    old: bool
    """Whether it lies under /WindowsHPC rather than /hpc."""
    handler: Handler
    guard: Callable[..., Any] | None
    """A native route. Whoever it would refuse is refused before anything else is said about the request."""

    async def serve(self, exchange: Exchange, **arguments: Any) -> Reply | web.Response | None:
        if self.guard:
            exchange.authorise(self.guard, arguments.get("job_id"))
        return await self.handler(exchange, **arguments)


ENDPOINTS: list[Endpoint] = []


def endpoint(
    method: str, path: str | None, old_path: str | None = None, *, guard: Callable[..., Any] | None = None
) -> Callable[[SomeHandler], SomeHandler]:
    def register(handler: SomeHandler) -> SomeHandler:
        for old, each in ((False, path), (True, old_path)):
            if each:
                ENDPOINTS.append(Endpoint(method, each, old, handler, guard))
        return handler

    return register

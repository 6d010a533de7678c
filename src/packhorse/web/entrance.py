"""The little of the console that every head loads. The rest waits until a browser or a scraper calls."""

import asyncio
from functools import partial

from aiohttp import web

from packhorse.head.cluster_routes import get_variables
from packhorse.head.commit_loop import Head
from packhorse.head.permissions import Access
from packhorse.head.routing import Call, Site, route
from packhorse.model import text
from packhorse.model.api.web import NewTicket, ServiceInfo, Ticket
from packhorse.web import browser_sessions, loopback

SEGMENTS = (
    *("", "jobs", "nodes", "groups", "pools", "reservations", "diagnostics", "configuration"),
    *("sign-in", "sign-out", "static"),
)

_LOOPBACKS: dict[Head, loopback.Loopback] = {}
"""That of each head that this process serves now."""


async def attend(site: Site) -> None:
    site.mounts.update(dict.fromkeys(SEGMENTS, _serve_console), metrics=_serve_metrics)
    async with loopback.serving(partial(_serve_console, site)) as _LOOPBACKS[site.head]:
        try:
            await asyncio.Event().wait()
        finally:
            del _LOOPBACKS[site.head]


@route("POST", "/console-tickets", Access.USER, internal=True)
async def create_ticket(call: Call, body: NewTicket) -> Ticket:
    """Make a ticket for the web console. The session that it begins ends if the caller's token does."""
    on_loopback = call.caller.local and call.site.callers.sole_user
    port = await _LOOPBACKS[call.site.head].open(body.port) if on_loopback else None
    return Ticket(await browser_sessions.issue_ticket(call.site, call.caller), port)


@route("GET", "/service-registrations", Access.ADMINISTRATOR, internal=True)
async def list_service_registrations(call: Call) -> list[ServiceInfo]:
    """The services that are registered, as the head's machine sees their files."""
    from packhorse.soa import registration

    path = text.unescape((await get_variables(call)).get(registration.PATH_VARIABLE, ""))
    found = []
    for entry in await asyncio.to_thread(registration.listing, path):
        service = entry.registration.service if entry.registration else ""
        found.append(ServiceInfo(*map(text.escape, (entry.name, entry.file, service, entry.problem))))
    return found


async def _serve_console(site: Site, request: web.Request) -> web.StreamResponse:
    from packhorse.web.server import serve

    return await serve(site, request)


async def _serve_metrics(site: Site, request: web.Request) -> web.StreamResponse:
    from packhorse.web.metrics import serve

    return await serve(site, request)

"""Puts a head together and serves it."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from pathlib import Path

from aiohttp import web
from msgspec import Struct

from packhorse.head import cluster_routes, job_routes, openapi, retention  # noqa: F401  (They register their routes.)
from packhorse.head.auth import Gate
from packhorse.head.links import Links
from packhorse.head.routing import ROUTES, Site, errors_as_json
from packhorse.head.service import Head
from packhorse.model.errors import NotAllowed, Unavailable
from packhorse.model.records import ClusterRecord
from packhorse.model.values import MAX_REQUEST_BYTES
from packhorse.scheduler import events
from packhorse.store.database import open_database
from packhorse.store.threads import Store

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class HeadConfig(Struct, frozen=True, kw_only=True):
    name: str
    owner: str
    database: Path
    network_file_system: bool
    socket_path: str
    https: tuple[str, int, ssl.SSLContext] | None
    defaults: ClusterRecord
    node_names: Collection[str]
    """Stored nodes with other names are forgotten."""


async def serve(config: HeadConfig, stop: asyncio.Event) -> None:
    """Run until `stop` is set. Stopping ends no task."""
    store = Store(open_database(config.database, network_file_system=config.network_file_system))
    head = await Head.open(store, config.defaults)
    site = Site(config.name, head, Links(head), Gate(store, config.owner), stop.set)
    runner = web.AppRunner(_application(site), access_log=None, shutdown_timeout=0.05)
    await runner.setup()
    async with asyncio.TaskGroup() as group:  # If one of these dies, the head must not linger half alive.
        workers = [group.create_task(head.run()), group.create_task(retention.keep_purging(head))]
        for node in await head.ask(events.DescribeNodes()):
            if node.name not in config.node_names:
                await head.ask(events.RemoveNode(node.name))
        if config.https:
            host, port, context = config.https
            try:
                await web.TCPSite(runner, host, port, ssl_context=context).start()
            except OSError as error:
                raise Unavailable(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
        await web.UnixSite(runner, config.socket_path, backlog=4096).start()
        await stop.wait()
        await runner.cleanup()
        for worker in workers:
            worker.cancel()
    store.close()


def _application(site: Site) -> web.Application:
    async def for_nodes(handler: _Handler, request: web.Request) -> web.StreamResponse:
        if not site.gate.is_local_owner(request):
            raise NotAllowed("Nodes connect through the head's own socket.")
        return await handler(request)

    application = web.Application(middlewares=[errors_as_json], client_max_size=MAX_REQUEST_BYTES)
    for each in ROUTES:
        application.router.add_route(each.method, each.path, partial(each.serve, site))
    application.router.add_get("/link", partial(for_nodes, site.links.serve_link))
    application.router.add_get("/link/streams/{stream}", partial(for_nodes, site.links.serve_stream))
    return application

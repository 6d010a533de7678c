"""Puts a head together and serves it. Importing a module of routes registers them."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Collection, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web
from msgspec import Struct

from packhorse.head import (  # noqa: F401
    access_routes,
    archive,
    cluster_routes,
    job_routes,
    launch_routes,
    node_routes,
    openapi,
    report_routes,
    reservation_routes,
    retention,
    splices,
    template_routes,
)
from packhorse.head.callers import Callers
from packhorse.head.links import Links
from packhorse.head.pools import routes  # noqa: F401
from packhorse.head.pools.registry import Pools
from packhorse.head.routing import ROUTES, Site, errors_as_json
from packhorse.head.service import Head
from packhorse.head.tls import JOB_TOKEN_KEY, Keys, job_token_secret
from packhorse.model.errors import Unavailable
from packhorse.model.pools import BORROWING_FLAG
from packhorse.model.records import ClusterRecord
from packhorse.model.values import MAX_REQUEST_BYTES
from packhorse.scheduler import events
from packhorse.store import notices
from packhorse.store.database import open_database
from packhorse.store.threads import Store


class HeadConfig(Struct, frozen=True, kw_only=True):
    name: str
    folder: Path
    network_file_system: bool
    socket_path: str
    listen: tuple[str, int] | None
    keys: Keys
    defaults: ClusterRecord
    own_host: Callable[[asyncio.Event], Coroutine[Any, Any, None]]
    """Serves as the node manager for the head's own hooks, from when it is wanted until it is canceled."""
    extensions: Collection[Callable[[Site], Coroutine[Any, Any, None]]] = ()
    """Parts that speak another system's formats. They run beside the head until it stops."""
    address: str = ""
    """What nodes call the head, if they can."""
    sole_user: str | None = None
    node_names: Collection[str] | None = None
    """If given, stored nodes with other names are forgotten, unless a pool has borrowed them."""


@asynccontextmanager
async def opened(config: HeadConfig, stop: Callable[[], None] = lambda: None) -> AsyncIterator[Site]:
    """A head with its store, which does nothing until it is served."""
    # Either file is written only once the database holds a cluster.
    set_up = any((config.folder / name).exists() for name in (JOB_TOKEN_KEY, "head.json"))
    path = config.folder / archive.DATABASE
    store = Store(open_database(path, network_file_system=config.network_file_system, set_up=set_up))
    try:
        head = await Head.open(store, config.defaults)
        callers = Callers(head, job_token_secret(config.folder), config.keys.authority, config.sole_user)
        pools = Pools(head, callers, config.address, config.folder / BORROWING_FLAG if config.sole_user else None)
        yield Site(config.name, head, Links(head, callers), callers, config.folder, stop, pools)
    finally:
        store.close()


async def serve(config: HeadConfig, stop: asyncio.Event) -> None:
    """Run until `stop` is set. Stopping ends no task."""
    # If a worker dies, the group ends the head, which must not linger half alive.
    async with opened(config, stop.set) as site, asyncio.TaskGroup() as group:
        head = site.head
        runner = web.AppRunner(application(site), access_log=None, shutdown_timeout=0.05)
        await runner.setup()
        workers = [group.create_task(head.run()), group.create_task(retention.keep_purging(head))]
        workers.append(group.create_task(_keep_mailing(site)))
        workers += (group.create_task(extension(site)) for extension in config.extensions)
        for node in await head.ask(events.DescribeNodes()) if config.node_names is not None else ():
            if node.name not in (config.node_names or ()) and not node.pool:
                await head.ask(events.RemoveNode(node.name))
        if config.listen:
            host, port = config.listen
            try:
                await web.TCPSite(runner, host, port, ssl_context=config.keys.context, backlog=4096).start()
            except OSError as error:
                raise Unavailable(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
        await web.UnixSite(runner, config.socket_path, backlog=4096).start()
        os.chmod(config.socket_path, 0o600 if config.sole_user else 0o666)
        workers.append(group.create_task(config.own_host(head.own_host_wanted)))
        await stop.wait()
        await runner.cleanup()
        for worker in workers:
            worker.cancel()


async def _keep_mailing(site: Site) -> None:
    """Most heads never send mail, so its libraries are loaded only when some is due."""
    if not await site.head.store.read(notices.unsent, 0, 1):
        await site.head.mail_due.wait()
    from packhorse.head.mail import Mailer

    await Mailer(site.head, site.name).run()


def application(site: Site) -> web.Application:
    served = web.Application(middlewares=[errors_as_json], client_max_size=MAX_REQUEST_BYTES)
    for each in ROUTES:
        served.router.add_route(each.method, each.path, partial(each.serve, site))
    served.router.add_route("GET", "/link", site.links.serve_link)
    served.router.add_route("GET", "/link/streams/{stream}", site.links.serve_stream)
    splicer = splices.Splices(site)
    served.router.add_route("GET", splices.CLIENT_PATH, splicer.serve_client)
    served.router.add_route("GET", splices.NODE_PATH, splicer.serve_node)
    served.router.add_route("*", "/{mounted:(?!api/|link)(?s:.*)}", partial(_serve_mounted, site))
    return served


async def _serve_mounted(site: Site, request: web.Request) -> web.StreamResponse:
    serve_below = site.mounts.get(request.rel_url.raw_path.lstrip("/").partition("/")[0].lower())
    if serve_below is None:
        raise web.HTTPNotFound
    return await serve_below(site, request)

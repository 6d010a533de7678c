"""What plugs into a head, although the head does not import it."""

from aiohttp import web

from packhorse.daemons.providers import PROVIDERS
from packhorse.diagnostics import routes as diagnostic_routes
from packhorse.diagnostics.documents import has_runs
from packhorse.head.context import Site
from packhorse.head.load_history import keep_sampling
from packhorse.web import entrance


async def _run_filters(site: Site) -> None:
    """Most heads have no filter, so nothing is loaded until one has a job to look at."""
    first = await site.head.consultations.get()
    from packhorse.daemons.filter_wiring import consultant

    await consultant(site).run(first)


async def _drive_diagnostics(site: Site) -> None:
    """Nothing more is loaded until there is a run."""
    if not site.head.store.look_up(has_runs):
        await site.wakers[diagnostic_routes.WAKER].wait()
    from packhorse.diagnostics.driver import keep_driving

    await keep_driving(site)


async def _mount_rest(site: Site) -> None:
    site.mounts.update(hpc=_serve_rest, windowshpc=_serve_rest)


async def _serve_rest(site: Site, request: web.Request) -> web.StreamResponse:
    """Most heads never hear from a client of HPC Pack's, so nothing is loaded until one calls."""
    from packhorse.hpcpack.rest.server import serve

    return await serve(site, request)


async def _keep_pools(site: Site) -> None:
    await site.pools.run({name: halves.provider for name, halves in PROVIDERS.items()})


EXTENSIONS = (_keep_pools, _run_filters, _drive_diagnostics, _mount_rest, keep_sampling, entrance.attend)

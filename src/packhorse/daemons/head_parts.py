"""What plugs into a head, although the head does not import it."""

from aiohttp import web

from packhorse.daemons.providers import PROVIDERS
from packhorse.diagnostics import routes as diagnostic_routes
from packhorse.diagnostics.documents import has_runs
from packhorse.head.context import HeadContext
from packhorse.head.load_history import keep_sampling
from packhorse.web import entrance


async def _run_filters(context: HeadContext) -> None:
    """Most heads have no filter, so nothing is loaded until one has a job to look at."""
    first = await context.head.filter_requests.get()
    from packhorse.daemons.filter_wiring import dispatcher

    await dispatcher(context).run(first)


async def _drive_diagnostics(context: HeadContext) -> None:
    """Nothing more is loaded until there is a run."""
    if not context.head.store.look_up(has_runs):
        await context.wakers[diagnostic_routes.WAKER].wait()
    from packhorse.diagnostics.driver import keep_driving

    await keep_driving(context)


async def _mount_rest(context: HeadContext) -> None:
    context.mounts.update(hpc=_serve_rest, windowshpc=_serve_rest)


async def _serve_rest(context: HeadContext, request: web.Request) -> web.StreamResponse:
    """Most heads never hear from a client of HPC Pack's, so nothing is loaded until one calls."""
    from packhorse.hpcpack.rest.server import serve

    return await serve(context, request)


async def _keep_pools(context: HeadContext) -> None:
    await context.pools.run({name: halves.provider for name, halves in PROVIDERS.items()})


EXTENSIONS = (_keep_pools, _run_filters, _drive_diagnostics, _mount_rest, keep_sampling, entrance.attend)

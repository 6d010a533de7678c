"""/api/v1/pools."""

from msgspec.structs import replace

from packhorse.head.api.routing import Call, route
from packhorse.head.auth.permissions import Access, is_administrator
from packhorse.model.api import Receipt
from packhorse.model.api.node_pools import Pool, PoolChange, PoolInfo, PoolRemoval

_POOL = "/pools/{name}"


@route("GET", "/pools", Access.USER)
async def list_pools(call: Call) -> list[PoolInfo]:
    """List the elastic pools, with their allocations."""
    return [_as_seen_by(call, pool) for pool in await call.site.pools.describe()]


@route("GET", _POOL, Access.USER)
async def get_pool(call: Call, name: str) -> PoolInfo:
    """Show an elastic pool."""
    return _as_seen_by(call, (await call.site.pools.describe(name))[0])


@route("POST", "/pools", Access.ADMINISTRATOR)
async def add_pool(call: Call, body: Pool) -> Receipt:
    """Add an elastic pool. One whose allocations the provider would not accept is refused with its message."""
    user, _ = await call.site.callers.account(body.user or call.user)
    await call.site.pools.add(replace(body, user=user))
    return Receipt()


@route("PATCH", _POOL, Access.ADMINISTRATOR)
async def change_pool(call: Call, name: str, body: PoolChange) -> Receipt:
    """Resize an elastic pool. Nodes beyond a lower maximum finish their work before they go."""
    await call.site.pools.change(name, body)
    return Receipt()


@route("DELETE", _POOL, Access.ADMINISTRATOR)
async def remove_pool(call: Call, name: str, query: PoolRemoval) -> Receipt:
    """Requeue what runs on an elastic pool's nodes. It is listed as Removing until it has given everything back."""
    await call.site.pools.remove(name, query)
    return Receipt()


def _as_seen_by(call: Call, pool: PoolInfo) -> PoolInfo:
    return pool if is_administrator(call.caller) else replace(pool, spec=replace(pool.spec, env={}))

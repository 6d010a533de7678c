"""The pages of nodes, their groups and their reservations."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import TypeVar

from packhorse.head import node_routes as native
from packhorse.head.job_routes import list_jobs
from packhorse.head.reservation_routes import create_reservation, list_reservations
from packhorse.head.summary_routes import count_groups, get_census, get_machine_use, search_nodes
from packhorse.model import api
from packhorse.model.api import NodeInfo
from packhorse.model.errors import Unavailable
from packhorse.model.states import NodeState
from packhorse.model.summaries import NodeSearch
from packhorse.model.systems import System
from packhorse.model.values import BUILT_IN_GROUPS, GPU_GROUP
from packhorse.web import drawings
from packhorse.web.visits import Page, Visit, page

Answer = TypeVar("Answer")

_ROWS = {"map": 500, "list": 100}
_PATIENCE_SECONDS = 1.5
_MEASURES: dict[str, Callable[[NodeInfo], tuple[int, int]]] = {
    "cores": lambda node: (node.busy_cores, node.cores),
    "memory": lambda node: (node.memory_mb - node.free_memory_mb, node.memory_mb),
    "gpus": lambda node: (sum(gpu.job_id is not None for gpu in node.gpus), len(node.gpus)),
}


@page("/nodes")
async def nodes_page(visit: Visit) -> Page:
    size, measure = visit.choice("view", _ROWS), visit.choice("by", _MEASURES)
    state = visit.choice("state", {"": []} | {state.value: [state] for state in NodeState})
    offset = visit.number("offset")
    wanted = NodeSearch(name=visit.text("name"), state=state, group=visit.text("group"), offset=offset, limit=size)
    found = await visit.ask(search_nodes, wanted)
    values = {
        "found": found,
        "tiles": [(node, *measure(node), drawings.level(*measure(node))) for node in found.rows],
        "offset": offset,
        "size": size,
        "census": await visit.ask(get_census),
        "groups": await visit.ask(count_groups),
    }
    return Page("nodes.html", values | _rights(visit), refresh=2)


@page("/nodes/{name}")
async def node_page(visit: Visit, name: str) -> Page:
    node: NodeInfo = await visit.ask(native.get_node, name)
    use, gpus, sessions = await asyncio.gather(
        _if_prompt(visit.ask(get_machine_use, name)),
        _if_prompt(visit.ask(native.list_gpus, name)),
        _if_prompt(visit.ask(native.list_node_sessions, name)),
    )
    values = {
        "node": node,
        "use": use,
        "gpus": gpus,
        "sessions": sessions and sessions.sessions,
        "cores": await visit.ask(native.list_cores, name),
        "jobs": await visit.ask(list_jobs, api.JobFilter(node=node.name, limit=50)),
        "groups": await visit.ask(count_groups),
    }
    return Page("node.html", values | _rights(visit), refresh=2)


@page("/groups")
async def groups_page(visit: Visit) -> Page:
    counts, chosen = await visit.ask(count_groups), visit.text("edit")
    values = {"groups": counts, "automatic": (*BUILT_IN_GROUPS, System.WINDOWS.group, GPU_GROUP), "chosen": chosen}
    return Page("groups.html", values | {"members": await members(visit, chosen) if chosen else []} | _rights(visit))


@page("/reservations")
async def reservations_page(visit: Visit) -> Page:
    values = {"reservations": await visit.ask(list_reservations), "may_reserve": visit.may(create_reservation)}
    return Page("reservations.html", values | {"now": datetime.now(UTC)}, refresh=5)


async def members(visit: Visit, group: str) -> list[str]:
    """With no group, every node."""
    names: list[str] = []
    while rows := (await visit.ask(search_nodes, NodeSearch(group=group, offset=len(names)))).rows:
        names += (node.name for node in rows)
    return names


def _rights(visit: Visit) -> dict[str, bool]:
    return {"may_drain": visit.may(native.take_offline), "may_group": visit.may(native.change_node)}


async def _if_prompt(question: Awaitable[Answer]) -> Answer | None:
    """The page of a frozen node is the one that people most want to see."""
    try:
        return await asyncio.wait_for(question, _PATIENCE_SECONDS)
    except (TimeoutError, Unavailable):
        return None

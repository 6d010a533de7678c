"""The pages of nodes, their groups and their reservations."""

import asyncio
from collections.abc import Awaitable
from datetime import UTC, datetime
from typing import TypeVar

from msgspec import Struct

from packhorse.head.api import node_routes as native
from packhorse.head.api.job_routes import list_jobs
from packhorse.head.api.reservation_routes import create_reservation, list_reservations
from packhorse.head.api.summary_routes import count_groups, get_machine_use, get_summary, search_nodes
from packhorse.model import api
from packhorse.model.api import NodeInfo
from packhorse.model.api.summaries import MachineUse, NodeSearch
from packhorse.model.errors import NotFound, Unavailable
from packhorse.model.spec.states import NodeState
from packhorse.model.spec.systems import System
from packhorse.model.spec.values import BUILT_IN_GROUPS, GPU_GROUP
from packhorse.web import drawings, rendering
from packhorse.web.visits import Page, Visit, page

Answer = TypeVar("Answer")

_ROWS = {"map": 500, "list": 100}
_PATIENCE_SECONDS = 1.5
_MEASURES = {"cores": "Cores held", "load": "Load", "memory": "Memory in use", "gpus": "GPUs held"}


class Tile(Struct):
    node: NodeInfo
    level: int
    text: str


@page("/nodes")
async def nodes_page(visit: Visit) -> Page:
    size, measure = visit.choice("view", _ROWS), visit.choice("by", {name: name for name in _MEASURES})
    state = visit.choice("state", {"": []} | {state.value: [state] for state in NodeState})
    offset = visit.number("offset")
    wanted = NodeSearch(name=visit.text("name"), state=state, group=visit.text("group"), offset=offset, limit=size)
    found = await visit.ask(search_nodes, wanted)
    values = {
        "found": found,
        "tiles": await _tiles(visit, found.rows, measure),
        "measures": _MEASURES,
        "by": measure,
        "offset": offset,
        "size": size,
        "summary": await visit.ask(get_summary),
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


async def _tiles(visit: Visit, nodes: list[NodeInfo], measure: str) -> list[Tile]:
    """The head knows what jobs hold. For load and memory in use, it has to ask each node."""
    if measure in ("cores", "gpus"):
        return [_held(node, measure) for node in nodes]
    uses = await asyncio.gather(*(_if_prompt(visit.ask(get_machine_use, node.name)) for node in nodes))
    return [_measured(node, measure, use) for node, use in zip(nodes, uses, strict=True)]


def _held(node: NodeInfo, measure: str) -> Tile:
    part, whole = node.busy_cores, node.cores
    if measure == "gpus":
        part, whole = sum(gpu.job_id is not None for gpu in node.gpus), len(node.gpus)
    return Tile(node, drawings.level(part, whole), f"{part} of {whole}" if whole else "none")


def _measured(node: NodeInfo, measure: str, use: MachineUse | None) -> Tile:
    if use is None:
        return Tile(node, 0, "no answer")
    if measure == "load":
        return Tile(node, drawings.level(use.load, node.cores), f"{use.load:.2f}")
    return Tile(node, drawings.level(use.used_memory_mb, node.memory_mb), rendering.size(use.used_memory_mb))


def _rights(visit: Visit) -> dict[str, bool]:
    return {"may_drain": visit.may(native.take_offline), "may_group": visit.may(native.change_node)}


async def _if_prompt(question: Awaitable[Answer]) -> Answer | None:
    """The page of a frozen node is the one that people most want to see."""
    try:
        return await asyncio.wait_for(question, _PATIENCE_SECONDS)
    except (TimeoutError, Unavailable, NotFound):  # A borrowed node may have left since it was listed.
        return None

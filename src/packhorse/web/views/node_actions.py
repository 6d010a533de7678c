"""The forms of nodes, their groups and their reservations."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta

import msgspec

from packhorse.head.api import node_routes as native
from packhorse.head.api.reservation_routes import create_reservation, delete_reservation
from packhorse.model import api, hostlists
from packhorse.model.errors import InvalidRequest, suggestion
from packhorse.model.spec import grammar as g
from packhorse.model.spec.values import GroupName
from packhorse.model.text import plural
from packhorse.web.forms import Form
from packhorse.web.views.nodes import members
from packhorse.web.visits import Outcome, Visit, action, attempt_all

NODE_LIST = g.Grammar("names and ranges, such as n[1-3],login", hostlists.expand)
_LONGEST_RESERVATION_SECONDS = 100 * 365 * 86_400


@action("/nodes")
async def act_on_nodes(visit: Visit, form: Form) -> Outcome:
    names, verb = form.texts("node"), form.text("do")
    if not names:
        raise InvalidRequest("Tick one or more nodes first.")
    if verb == "online":
        return await _each(names, lambda name: visit.ask(native.bring_online, name), "Brought online")
    if verb in ("add", "remove"):
        group = _group(form)
        form.check()
        return await _regroup(visit, group, *((names, []) if verb == "add" else ([], names)))
    reason = form.parsed("reason", "A reason", g.TEXT, required=True) if verb == "drain" else ""
    form.check()
    outage = api.NodeOutage(reason=reason, force=bool(form.text("force")))
    done = "Drained" if reason else "Took offline"
    return await _each(names, lambda name: visit.ask(native.take_offline, name, outage), done)


@action("/groups")
async def set_members(visit: Visit, form: Form) -> Outcome:
    """A group exists while it has a member. So making one takes members, and removing them all deletes it."""
    group, verb = _group(form), form.text("do")
    wanted = [] if verb == "delete" else await node_list(visit, form, "members")
    form.check()
    present = await members(visit, group)
    if verb == "create" and present:
        return Outcome(errors={"group": f"There is already a group {group}."})
    joining, leaving = sorted({*wanted} - {*present}), sorted({*present} - {*wanted})
    return msgspec.structs.replace(await _regroup(visit, group, joining, leaving), go="/groups")


@action("/reservations")
async def reserve(visit: Visit, form: Form) -> Outcome:
    name, nodes = form.parsed("name", "A name", g.TEXT, required=True), await node_list(visit, form, "nodes")
    start = form.parsed("start", "The start", g.MOMENT) or datetime.now(UTC)
    seconds = form.parsed("length", "The length", g.RUN_TIME, required=True) or _LONGEST_RESERVATION_SECONDS
    users, maintenance = g.NAMES.parse(form.text("users")), bool(form.text("maintenance"))
    form.check()
    try:
        end = start + timedelta(seconds=seconds)
    except OverflowError:
        return Outcome(errors={"length": "It would end after the year 9999."})
    terms = api.Reservation(name=name, nodes=tuple(nodes), start_time=start, end_time=end, users=users)
    terms.maintenance = maintenance
    with form.sending():
        await visit.ask(create_reservation, terms)
    return Outcome(f"Reserved {plural(len(nodes), 'node')} as {name}.")


@action("/reservations/{name}/delete")
async def unreserve(visit: Visit, form: Form, name: str) -> Outcome:
    await visit.ask(delete_reservation, name)
    return Outcome(f"Ended the reservation {name}.")


async def node_list(visit: Visit, form: Form, field: str, *, required: bool = True) -> list[str]:
    names = [name.lower() for name in form.parsed(field, "A list of nodes", NODE_LIST, required=required) or ()]
    known = set(await members(visit, "")) if names else set()
    if unknown := next((name for name in names if name not in known), None):
        form.errors[field] = f"There is no node {unknown}.{suggestion(unknown, known)}"
    return list(dict.fromkeys(names))


def _group(form: Form) -> str:
    name = form.text("group").strip()
    try:
        return msgspec.convert(name, GroupName)
    except msgspec.ValidationError:
        form.errors["group"] = "A group needs a name of at most 64 characters, without a comma."
        return name


async def _regroup(visit: Visit, group: str, joining: Sequence[str], leaving: Sequence[str]) -> Outcome:
    changes = dict.fromkeys(joining, api.NodeChange(add_groups=[group]))
    changes |= dict.fromkeys(leaving, api.NodeChange(remove_groups=[group]))
    if not changes:
        return Outcome(f"{group} is as it was.")
    done = f"Changed the group {group} on"
    return await _each([*changes], lambda name: visit.ask(native.change_node, name, changes[name]), done)


async def _each(names: list[str], change: Callable[[str], Awaitable[object]], done: str) -> Outcome:
    refusals = await attempt_all(map(change, names))
    subject = names[0] if len(names) == 1 else plural(len(names) - len(refusals), "node")
    return Outcome(" ".join([f"{done} {subject}.", *refusals[:3]]))

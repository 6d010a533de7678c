"""`packhorse sessions`, which lists the nodes' graphical sessions."""

from collections.abc import Iterator

import click

from packhorse.cli import display
from packhorse.cli.options import connect, json_option, print_json, scheduler_option
from packhorse.client.transport import quote
from packhorse.model.spec.desktops import NodeSessions


@click.command()
@click.argument("node", required=False)
@json_option
@scheduler_option
def sessions(node: str | None, as_json: bool) -> None:
    """List the nodes' graphical sessions, and their owners."""
    if node:
        found = [connect().transport.call("GET", f"/nodes/{quote(node)}/sessions", NodeSessions)]
    else:
        found = connect().transport.call("GET", "/sessions", list[NodeSessions])
    if as_json:
        print_json(found)
    else:
        rows = (row for each in found for row in _rows(each))
        display.print_table(("Node", "Session", "User", "Id", "Display"), rows)


def _rows(found: NodeSessions) -> Iterator[tuple[str, ...]]:
    if not found.sessions:
        yield found.node, "no answer" if found.sessions is None else "none", "", "", ""
        return
    for each in found.sessions:
        yield found.node, "created console" if each.created else each.seat, each.user, each.id, each.display

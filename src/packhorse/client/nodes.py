"""What only the nodes themselves know, and the head asks them for."""

from packhorse.client.calls import Client
from packhorse.client.transport import quote
from packhorse.model.protocol.gpus import GpuDetails
from packhorse.model.spec.desktops import NodeSessions


def gpus(client: Client, node: str) -> list[GpuDetails]:
    return client.transport.call("GET", f"/nodes/{quote(node)}/gpus", list[GpuDetails])


def sessions(client: Client, node: str | None = None) -> list[NodeSessions]:
    if node is None:
        return client.transport.call("GET", "/sessions", list[NodeSessions])
    return [client.transport.call("GET", f"/nodes/{quote(node)}/sessions", NodeSessions)]

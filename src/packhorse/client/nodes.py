"""What only the nodes themselves know, and the head asks them for."""

from packhorse.client.calls import Client
from packhorse.client.transport import quote
from packhorse.model.protocol.gpus import GpuDetails


def gpus(client: Client, node: str) -> list[GpuDetails]:
    return client.transport.call("GET", f"/nodes/{quote(node)}/gpus", list[GpuDetails])

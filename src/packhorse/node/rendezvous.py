"""Lets `torchrun` and its like meet at a personal cluster's `node1`, which is this machine but does not resolve.

Only root could make it resolve. So where a step gives such a name as an address, its tasks get `localhost` instead.
"""

import re
from collections.abc import Mapping

from packhorse.model.protocol.messages import Start

_OWN_NODE = re.compile(r"node\d+")
_ADDRESS_VARIABLE = "MASTER_ADDR"
_OPTION = r"--(?:master.addr|rdzv.endpoint|main.process.ip)[=\s\0]+[\"']?"


def own_nodes(order: Start) -> list[str]:
    """The job's nodes, unless some are other machines."""
    names = [name for name, _ in order.nodes]
    return names if all(map(_OWN_NODE.fullmatch, names)) else []


def variables(nodes: list[str], given: Mapping[str, str]) -> dict[str, str]:
    """Lightning would take the first of the job's nodes, unless it is given an address."""
    address = given.get(_ADDRESS_VARIABLE)
    changed = {name: new for name, value in given.items() if "node" in value and (new := _local(nodes, value)) != value}
    return changed | ({_ADDRESS_VARIABLE: "localhost"} if address is None or address in nodes else {})


def command(nodes: list[str], words: list[str]) -> list[str]:
    return _local(nodes, "\0".join(words)).split("\0") if "\0" not in "".join(words) else words


def _local(nodes: list[str], text: str) -> str:
    return re.sub(rf"({_OPTION})(?:{'|'.join(nodes)})(?![\w.-])", r"\1localhost", text)

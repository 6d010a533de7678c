"""Nodes, partitions and reservations as Slurm would describe them."""

from datetime import UTC, datetime

from packhorse.client.calls import Client
from packhorse.model import hostlists
from packhorse.model.api import NodeInfo, Reservation
from packhorse.model.claims import show_amount
from packhorse.model.spec.states import NodeState
from packhorse.model.spec.values import BUILT_IN_GROUPS
from packhorse.slurm.columns import natural
from packhorse.slurm.options import Failure

STATES = {
    "alloc": "allocated",
    "down*": "down*",
    "drain": "drained",
    "drng": "draining",
    "idle": "idle",
    "maint": "maint",
    "mix": "mixed",
    "resv": "reserved",
}
OUT_OF_SERVICE = ("down*", "drain", "drng")

_FLAGGED_STATES = {
    "down*": "DOWN+NOT_RESPONDING",
    "drain": "IDLE+DRAIN",
    "maint": "IDLE+MAINTENANCE+RESERVED",
    "resv": "IDLE+RESERVED",
}
_STATE_NAMES = {
    NodeState.UNREACHABLE: "down*",
    NodeState.DRAINING: "drng",
    NodeState.DRAINED: "drain",
    NodeState.OFFLINE: "drain",
}


def in_order(client: Client) -> list[NodeInfo]:
    return sorted(client.nodes(), key=lambda node: natural(node.name))


def state(node: NodeInfo, reservations: list[Reservation]) -> str:
    """One of STATES."""
    if node.state in _STATE_NAMES:
        return _STATE_NAMES[node.state]
    if node.busy_cores:
        return "alloc" if node.busy_cores >= node.cores else "mix"
    active = covering(node, reservations)
    return "maint" if any(each.maintenance for each in active) else "resv" if active else "idle"


def full_state(node: NodeInfo, short: str) -> str:
    """One of STATES with its flags, as `scontrol show node` has it."""
    if short == "drng":
        return "ALLOCATED+DRAIN" if node.busy_cores >= node.cores else "MIXED+DRAIN"
    return _FLAGGED_STATES.get(short) or STATES[short].upper()


def covering(node: NodeInfo, reservations: list[Reservation]) -> list[Reservation]:
    return [each for each in reservations if is_active(each) and node.name in each.nodes]


def outage_user(node: NodeInfo) -> str:
    return node.outage_user or ("packhorse" if reason(node) else "Unknown")


def reason(node: NodeInfo) -> str:
    return node.reason or ("Not responding" if node.state is NodeState.UNREACHABLE else "")


def features(node: NodeInfo) -> str:
    return ",".join(group for group in node.groups if group not in BUILT_IN_GROUPS) or "(null)"


def gres(node: NodeInfo) -> str:
    gpus = [f"gpu:{len(node.gpus)}"] if node.gpus else []
    return ",".join(gpus + [f"{name}:{show_amount(each.total)}" for name, each in node.resources.items()]) or "(null)"


def gpus_used(node: NodeInfo) -> float:
    return sum(gpu.shared or gpu.job_id is not None for gpu in node.gpus)


def gres_used(node: NodeInfo) -> str:
    gpus = [f"gpu:{gpus_used(node):g}"] if node.gpus else []
    return ",".join(gpus + [f"{name}:{show_amount(each.in_use)}" for name, each in node.resources.items()]) or "(null)"


def partitions(nodes: list[NodeInfo]) -> dict[str, list[NodeInfo]]:
    """The default partition comes first."""
    members: dict[str, list[NodeInfo]] = {BUILT_IN_GROUPS[0]: []}
    for node in nodes:
        for group in node.groups:
            members.setdefault(group, []).append(node)
    return members


def is_active(reservation: Reservation) -> bool:
    return reservation.start_time <= datetime.now(UTC) < reservation.end_time


def expand(text: str) -> list[str]:
    try:
        return hostlists.expand(text)
    except ValueError as error:
        raise Failure(f"Invalid node list {text[:200]!r}: {error}") from None

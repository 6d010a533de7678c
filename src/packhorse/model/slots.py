"""A slot is a core or a GPU of one node. Core N is slot N, and GPU N is slot ~N, which is negative."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from packhorse.model.claims import GPU_PARTS

if TYPE_CHECKING:
    from packhorse.model.protocol.messages import Hardware


def cores_in(slots: Iterable[int]) -> list[int]:
    return [slot for slot in slots if slot >= 0]


def gpus_in(slots: Iterable[int]) -> list[int]:
    return sorted(~slot for slot in slots if slot < 0)


def core_count(slots: Collection[int]) -> int:
    return len(slots) if min(slots, default=0) >= 0 else len(cores_in(slots))


def width(slots: Collection[int]) -> int:
    """How many processes a share of a node is meant for: one for each core, or if it has none, for each GPU."""
    return core_count(slots) or len(slots)


def charged(slots: Collection[int], whole_node: "Hardware | None") -> tuple[int, int]:
    """The cores and the `GPU_PARTS` that a share of a node costs. An exclusive job pays for the whole node."""
    if whole_node and slots:
        return len(whole_node.cores), len(whole_node.gpus) * GPU_PARTS
    cores = core_count(slots)
    return cores, (len(slots) - cores) * GPU_PARTS

"""A slot is a core or a GPU of one node. Core N is slot N, and GPU N is slot ~N, which is negative."""

from collections.abc import Collection, Iterable


def cores_in(slots: Iterable[int]) -> list[int]:
    return [slot for slot in slots if slot >= 0]


def gpus_in(slots: Iterable[int]) -> list[int]:
    return sorted(~slot for slot in slots if slot < 0)


def core_count(slots: Collection[int]) -> int:
    return len(slots) if min(slots, default=0) >= 0 else len(cores_in(slots))


def width(slots: Collection[int]) -> int:
    """How many processes a share of a node is meant for: one for each core, or if it has none, for each GPU."""
    return core_count(slots) or len(slots)

"""A claim is what one attempt holds on a node beside its slots: more memory, part of a GPU, a site's own resources."""

import re
from collections.abc import Iterable

from msgspec import Struct

GPU_PARTS = 1_000_000
"""GPUs are counted in millionths, so that sums are exact."""
MAX_AMOUNT = 2**60

_SUFFIXES = "KMGTP"
_AMOUNT = re.compile(rf"([0-9]{{1,18}})([{_SUFFIXES}]?)", re.IGNORECASE)


class Claim(Struct, frozen=True, omit_defaults=True):
    memory_mb: int = 0
    """Beyond what its job sets aside with the slots."""
    counts: tuple[tuple[str, int], ...] = ()
    """Of resources, by name."""
    gpu_parts: int = 0
    user: str = ""
    """Whose part of a GPU it is."""
    device: int | None = None
    """The slot of that GPU, once it is chosen."""

    def describe(self) -> list[str]:
        """Each thing but the memory."""
        share = [f"{as_gpus(self.gpu_parts)} of a GPU"] if self.gpu_parts else []
        return share + [f"{name}={show_amount(count)}" for name, count in self.counts]


def parts_of(share: float) -> int:
    """It rounds down, so that six sixths fit on one device."""
    return int(share * GPU_PARTS + 1e-6)


def as_gpus(parts: int) -> int | float:
    """For people to read."""
    gpus = round(parts / GPU_PARTS, 3)
    return int(gpus) if gpus.is_integer() else gpus


def in_use(name: str, claims: Iterable[Claim]) -> int:
    return sum(count for claim in claims for each, count in claim.counts if each == name)


def parse_amount(text: str) -> int:
    """As in Slurm, each of K, M, G, T and P is 1,024 times the one before."""
    if not (found := _AMOUNT.fullmatch(text.strip())):
        raise ValueError("expected a whole number, which may end in K, M, G, T or P")
    amount = int(found[1]) << (10 * (_SUFFIXES.index(found[2].upper()) + 1) if found[2] else 0)
    if amount > MAX_AMOUNT:
        raise ValueError("the number is too large")
    return amount


def show_amount(amount: int) -> str:
    for power, suffix in reversed(list(enumerate(_SUFFIXES, start=1))):
        if amount and amount % 1024**power == 0:
            return f"{amount // 1024**power}{suffix}"
    return str(amount)

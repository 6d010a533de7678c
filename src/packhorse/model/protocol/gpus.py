"""What a node can be told about its GPUs, and what it tells of them."""

import re

from msgspec import Struct

from packhorse.model.spec.values import Count, Name

AUTOMATIC = "auto"
MAX_GPUS = 1024

_ID = re.compile(r"0|[1-9]\d{0,3}|(?:GPU|MIG)-[\w/-]{1,100}", re.ASCII)


class GpuUse(Struct, frozen=True):
    """A figure that the driver does not give is None."""

    id: Name
    used_memory_mb: Count | None = None
    busy_percent: Count | None = None


class GpuDetails(Struct, kw_only=True):
    id: str
    model: str
    memory_mb: int
    job_id: int | None
    shared: float = 0
    used_memory_mb: int | None
    busy_percent: int | None


def declared(text: str) -> int | list[str] | None:
    """What `--gpus` says: a count, the devices' ids, or None for those that the driver finds."""
    if text == AUTOMATIC:
        return None
    if re.fullmatch(r"\d{1,4}", text, re.ASCII) and int(text) <= MAX_GPUS:
        return int(text)
    ids = [each.strip() for each in text.removesuffix(",").split(",")]
    if text.isdigit() or len(ids) > MAX_GPUS or not all(map(_ID.fullmatch, ids)):
        raise ValueError(f"{text[:80]!r} is not a count up to {MAX_GPUS}, indexes or UUIDs with commas, or `auto`.")
    if len(set(ids)) < len(ids):
        raise ValueError(f"{text[:80]!r} names a device twice.")
    return ids


def declaration(text: str) -> str:
    """The text itself, once it is known to be one that `declared` reads."""
    declared(text := text.strip())
    return text

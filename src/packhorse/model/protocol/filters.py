"""What a head and the workers of its filter programs say to each other, as MessagePack behind its length."""

from msgspec import Struct, msgpack

LENGTH_BYTES = 8


class FilterRun(Struct):
    document: bytes
    programs: tuple[str, ...]
    arguments: tuple[str, ...]
    seconds: float
    may_edit: bool
    """Exit code 1 then means that the file was edited, and is no objection."""
    variables: dict[str, str]
    token: str


class FilterOutcome(Struct):
    exit_code: int | None
    message: str = ""
    document: bytes | None = None
    """Only if it was edited."""


def frame(message: FilterRun | FilterOutcome) -> bytes:
    data = msgpack.encode(message)
    return len(data).to_bytes(LENGTH_BYTES) + data

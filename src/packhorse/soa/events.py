"""What the broker's core hears, and what it has its shell do. A peer is the number of a connection."""

from msgspec import Struct

from packhorse.soa.messages import FromBroker, ToBroker


class Heard(Struct):
    peer: int
    message: ToBroker


class Left(Struct):
    peer: int


class Tick(Struct):
    pass


class Attempt(Struct, frozen=True):
    """A host as the head sees it."""

    node: str
    number: int
    failure: str = ""
    """Why it ended and what it wrote, if it failed."""


class Poll(Struct, kw_only=True):
    """The job as it stands, and the runs that have ended since the last poll."""

    nodes: list[str]
    running: list[Attempt] = []
    ended: list[Attempt] = []
    minimum: int = 1


class JobEnded(Struct):
    reason: str


class ExclusionRefused(Struct):
    order: "Exclude"
    cause: str


Event = Heard | Left | Tick | Poll | JobEnded | ExclusionRefused


class Send(Struct):
    peer: int
    message: FromBroker


class HangUp(Struct):
    peer: int


class Warn(Struct):
    text: str


class Resize(Struct):
    hosts: int


class Retire(Struct):
    number: int
    reason: str = "The host was idle."


class Exclude(Struct):
    node: str
    reason: str


class End(Struct):
    """Stop the job, and then the broker."""

    reason: str
    failed: bool


Order = Resize | Retire | Exclude
"""For the head, in the order given."""
Effect = Send | HangUp | Warn | Order | End

"""What a client, its broker and the hosts tell each other. To the broker, a payload is only bytes."""

import json
from enum import IntEnum
from typing import TypeVar

import msgspec
from msgspec import Struct

from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.soa.registration import Policy

MAX_PAYLOAD_BYTES = 2**30
FULL_BYTES = 4 * 2**20
"""A message that holds this much takes no further call or reply."""
HASH_SEED_VARIABLE = "PYTHONHASHSEED"
TICKET_VARIABLE = "PACKHORSE_SESSION"

Value = TypeVar("Value")


class Call(Struct, array_like=True, gc=False):
    id: int
    payload: bytes
    needs: tuple[int, ...] = ()
    """The shares that its host must have, in the order in which to load them."""


class Kind(IntEnum):
    SETTINGS = 0
    INITIALIZER = 1
    DEFINITION = 2
    FUNCTION = 3


class Outcome(IntEnum):
    RETURNED = 0
    RAISED = 1
    LOST = 2
    """The payload is a sentence from the broker."""
    BROKEN = 3
    """The payload is a sentence that says why the session cannot go on."""


class Reply(Struct, array_like=True, gc=False):
    id: int
    outcome: Outcome
    payload: bytes


class _Message(Struct, tag=True, array_like=True):
    pass


class Attach(_Message):
    """The client's first message."""


class Requests(_Message):
    calls: list[Call]
    backlog: int
    """How many more the client holds back."""


class Share(_Message):
    """A payload that many calls need. The broker keeps it, and sends it once to each host that gets such a call."""

    number: int
    kind: Kind
    payload: bytes


class Forget(_Message):
    """No call will need that share again."""

    number: int


class Output(_Message):
    """What a host's calls have written to a standard stream, on its way to the client."""

    descriptor: int
    data: bytes


class Close(_Message):
    failure: str = ""


class Hello(_Message):
    """A host's first message."""

    node: str
    number: int
    """The id of its sub-task."""


class Ready(_Message):
    """The host has loaded the service."""


class Report(_Message):
    replies: list[Reply]
    seconds: float
    """What those calls took together."""
    unstarted: list[int] = []
    """Calls that the host hands back."""
    leaving: bool = False
    spent: bool = False
    """The host has run as many calls as it may."""


class Welcome(_Message):
    """The broker's first message."""

    job_id: int


class Batch(_Message):
    calls: list[Call]


class Replies(_Message):
    replies: list[Reply]
    window: int
    """How many calls the client may have at the broker."""


class Ended(_Message):
    """The answer to every call that has had no reply."""

    reason: str


ToBroker = Attach | Requests | Share | Forget | Close | Hello | Ready | Report | Output
FromBroker = Welcome | Batch | Share | Forget | Replies | Output | Ended


class Functions(Struct, frozen=True):
    """What a host needs in order to run a client's own functions."""

    python: str
    calls_per_host: int | None
    seeded: bool = False
    """Whether the hash seed in a host's environment is ours, and so is not for calls to see."""


class Credentials(Struct, frozen=True):
    """A session's certificate and its private key, as PEM."""

    certificate: str
    key: str


class Ticket(Struct, frozen=True, kw_only=True):
    """How a host finds its broker. It is a variable of the task, which other users cannot see."""

    address: str
    port: int = 0
    credentials: Credentials
    patience: float
    """If a host that cannot reach the broker has not been excluded after this many seconds, there is no broker."""
    folder: str
    service: str | Functions


class Plan(Struct, frozen=True, kw_only=True):
    """What a client writes to the standard input of its new broker."""

    scheduler: str | None
    token: str | None
    job: JobSpec
    task: TaskSpec
    ticket: Ticket
    policy: Policy


class Opening(Struct, frozen=True, kw_only=True):
    """What the broker answers on its standard output: where it is, or the error that it met."""

    job_id: int = 0
    port: int = 0
    status: int = 0
    error: str = ""


def to_line(value: Struct) -> str:
    """Unlike msgspec's, the standard encoder carries the lone surrogates that a file name may hold."""
    return json.dumps(msgspec.to_builtins(value, enc_hook=str))


def from_line(line: str, kind: type[Value]) -> Value:
    return msgspec.convert(json.loads(line), kind)

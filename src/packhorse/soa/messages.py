"""What a client, its broker and the hosts tell each other. To the broker, a payload is only bytes."""

import json
from enum import IntEnum
from typing import TypeVar

import msgspec
from msgspec import Struct

from packhorse.model.specs import JobSpec, TaskSpec
from packhorse.soa.registration import Policy

MAX_PAYLOAD_BYTES = 2**30
FULL_BYTES = 4 * 2**20
"""A message that holds this much takes no further call or reply."""
TICKET_VARIABLE = "PACKHORSE_SESSION"

Value = TypeVar("Value")


class Call(Struct, array_like=True, gc=False):
    id: int
    payload: bytes


class Outcome(IntEnum):
    RETURNED = 0
    RAISED = 1
    LOST = 2
    """The payload is a sentence from the broker."""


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


class Close(_Message):
    pass


class Hello(_Message):
    """A host's first message."""

    node: str
    number: int
    """Its sub-task's id."""


class Ready(_Message):
    """The host has loaded the service."""


class Report(_Message):
    replies: list[Reply]
    seconds: float
    """What those calls took together."""
    unstarted: list[int] = []
    """Calls that the host hands back."""
    leaving: bool = False


class Welcome(_Message):
    """The broker's first message, which proves that it has the key."""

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


ToBroker = Attach | Requests | Close | Hello | Ready | Report
FromBroker = Welcome | Batch | Replies | Ended


class Functions(Struct, frozen=True):
    """What a host needs in order to run a client's own functions."""

    python: str
    path: list[str]


class Ticket(Struct, frozen=True, kw_only=True):
    """How a host finds its broker. It is a variable of the task, which other users cannot see."""

    addresses: list[str]
    port: int = 0
    key: bytes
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
    listen_on: str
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

"""The record of one lease: its order, then each start before it happens and each result after.

The node manager writes the header and hands the runner a descriptor. Records are length-prefixed msgpack, and a torn
last one is ignored. Nothing is synced: a spool need only outlast a process, since a reboot is noticed otherwise.
"""

import os
import struct
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from packhorse.model.messages import Result, Start
from packhorse.node.environment import Host

VERSION = 1
_LENGTH = struct.Struct("<I")


class Header(Struct, tag=0, array_like=True):
    version: int
    assignment: msgspec.Raw


class Assignment(Struct):
    order: Start
    host: Host


class Began(Struct, tag=1, array_like=True):
    number: int


class Ended(Struct, tag=2, array_like=True):
    result: Result


class Lingering(Struct, tag=3, array_like=True):
    """The sub-task that runs is the last that will."""


class Closed(Struct, tag=4, array_like=True):
    """Nothing runs, and nothing more will."""


class Contents(Struct):
    results: list[Result] = []
    running: int | None = None
    lingering: bool = False
    closed: bool = False


Record = Header | Began | Ended | Lingering | Closed
_encode = msgspec.msgpack.Encoder().encode
_decode_record = msgspec.msgpack.Decoder(Record).decode
_decode_assignment = msgspec.msgpack.Decoder(Assignment).decode


def begin(spool: int, assignment: Assignment) -> None:
    append(spool, Header(VERSION, msgspec.Raw(_encode(assignment))))


def append(spool: int, record: Record) -> None:
    body = _encode(record)
    data = _LENGTH.pack(len(body)) + body
    while data:
        data = data[os.write(spool, data) :]


def assignment(spool: int) -> Assignment | None:
    header = next(_records(spool), None)
    return _decode_assignment(header.assignment) if isinstance(header, Header) else None


def contents(spool: int) -> Contents:
    found = Contents()
    for record in _records(spool):
        match record:
            case Began(number):
                found.running = number
            case Ended(result):
                found.results.append(result)
                found.running = None
            case Lingering():
                found.lingering = True
            case Closed():
                found.closed = True
    return found


def _records(spool: int) -> Iterator[Record]:
    data = memoryview(os.pread(spool, os.fstat(spool).st_size, 0))
    position = 0
    while position + _LENGTH.size <= len(data):
        start = position + _LENGTH.size
        position = start + _LENGTH.unpack_from(data, position)[0]
        try:
            yield _decode_record(data[start:position])
        except msgspec.DecodeError:
            return

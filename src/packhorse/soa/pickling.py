"""Turns calls and their outcomes into payloads and back. Only a client and its hosts import this."""

import pickle
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import cloudpickle

from packhorse.model.errors import InvalidRequest, PackhorseError, Unavailable
from packhorse.soa.messages import MAX_PAYLOAD_BYTES, Call, Outcome, Reply

_PROTOCOL = 5  # Every Python that we support reads it, so a service need not run on its client's version.


class RemoteError(PackhorseError):
    """An exception as a host saw it. It is the `__cause__` of that exception, or stands in if that cannot travel."""

    def __init__(self, traceback: str, node: str) -> None:
        super().__init__(traceback, node)
        self.traceback, self.node = traceback, node

    def __str__(self) -> str:
        return f"On {self.node}:\n{self.traceback.rstrip()}"


class Pickled:
    """Arrives as the value that it was made from, which is pickled once however often it is sent."""

    def __init__(self, value: object) -> None:
        self._payload = dump(value)

    def __reduce__(self) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
        return pickle.loads, (self._payload,)


def dump(value: object) -> bytes:
    payload: bytes = cloudpickle.dumps(value, _PROTOCOL)
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise InvalidRequest(f"A request or a reply can be at most 1 GiB, and this is {len(payload):,} bytes.")
    return payload


def answer(service: Callable[..., Any], call: Call, node: str) -> Reply:
    try:
        arguments, keywords = pickle.loads(call.payload)
        return Reply(call.id, Outcome.RETURNED, dump(service(*arguments, **keywords)))
    except BaseException as error:  # Even SystemExit is the call's outcome, and not the host's.
        below_us = error.__traceback__ and error.__traceback__.tb_next
        text, pickled = "".join(traceback.format_exception(type(error), error, below_us)), b""
        with suppress(Exception):
            pickled = dump(error)
        return Reply(call.id, Outcome.RAISED, dump((pickled, text, node)))


def settle(future: Future[Any], reply: Reply) -> None:
    if reply.outcome is not Outcome.RETURNED:
        future.set_exception(_exception_in(reply))
        return
    try:
        value = pickle.loads(reply.payload)
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(value)


def _exception_in(reply: Reply) -> BaseException:
    if reply.outcome is Outcome.LOST:
        return Unavailable(reply.payload.decode())
    pickled, text, node = pickle.loads(reply.payload)
    remote = RemoteError(text, node)
    with suppress(BaseException):  # Its class may exist only on the host, or refuse the arguments that it kept.
        if isinstance(error := pickle.loads(pickled), BaseException):
            error.__cause__ = remote
            return error
    return remote

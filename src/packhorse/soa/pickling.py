"""Turns calls and their outcomes into payloads and back. Only a client and its hosts import this."""

import dis
import functools
import io
import operator
import pickle
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from types import BuiltinMethodType, CodeType, FunctionType, MethodType
from typing import Any
from weakref import WeakSet

import cloudpickle

from packhorse.model.errors import InvalidRequest, PackhorseError, Unavailable
from packhorse.soa.messages import MAX_PAYLOAD_BYTES, Call, Outcome, Reply

_PROTOCOL = 5  # Every Python that we support reads it, so a service need not run on its client's version.
CachedFunction = functools._lru_cache_wrapper

_native_classes: WeakSet[type] = WeakSet()
_received_classes: WeakSet[type] = WeakSet()


class RemoteError(PackhorseError):
    """An exception as a host saw it. It is the `__cause__` of that exception, or stands in if that cannot travel."""

    def __init__(self, traceback: str, node: str) -> None:
        super().__init__(traceback, node)
        self.traceback, self.node = traceback, node

    def __str__(self) -> str:
        return f"On {self.node}:\n{self.traceback.rstrip()}"


class WorkerLost(Unavailable, BrokenProcessPool):
    """A call has lost its host, or its whole session."""


class Broken(Exception):
    """A host can answer no call rightly, so the session must end."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by value what the other end cannot import. Each is used once."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, _PROTOCOL)

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        if (size := self._file.tell()) > MAX_PAYLOAD_BYTES:
            raise InvalidRequest(f"A request or a reply can be at most 1 GiB, and this is {size:,} bytes.")
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, MethodType | BuiltinMethodType) and (name := _name_of_method(value)):
            return pkgutil.resolve_name, (name,)
        reduction = super().reducer_override(value)
        if isinstance(value, type) and reduction is not NotImplemented and len(reduction) == 6:
            if value not in _received_classes:
                _native_classes.add(value)
            make, arguments, state, _, _, set_state = reduction
            remake = make, arguments, value.__bases__, type(value)
            return _remake_class, remake, (set_state, state), None, None, _set_class_state
        return reduction


class _ReplyPickler(Pickler):
    """An Executor's host has a copy of the client's `__main__`, so a name there means the same to both."""

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if name_in_main(value) else super().reducer_override(value)


def name_in_main(value: object) -> str:
    """The global of `__main__` through which this function or class is found, if there is one."""
    if isinstance(value, FunctionType | type | CachedFunction) and value.__module__ == "__main__":
        with suppress(AttributeError):
            if operator.attrgetter(name := getattr(value, "__qualname__", ""))(sys.modules["__main__"]) is value:
                return name.partition(".")[0]
    return ""


def _name_of_method(method: MethodType | BuiltinMethodType) -> str:
    """The name under which a module offers a method of its own instance, as `random` and `numpy.random` do.

    A copy would bring a copy of the generator along, and so draw the same numbers in every call.
    """
    module, name = type(method.__self__).__module__, getattr(method, "__name__", "")
    offered = module != "__main__" and getattr(sys.modules.get(module), name, None) is method
    return f"{module}:{name}" if offered else ""


def _remake_class(make: Callable[..., type], arguments: tuple[Any, ...], bases: tuple[type, ...], meta: type) -> type:
    """Make a class without the script's own hooks. They have run once, and would now register an empty shell."""
    places = [(ancestor, "__init_subclass__") for base in bases for ancestor in base.__mro__]
    places += [(ancestor, name) for ancestor in meta.__mro__ for name in ("__new__", "__init__")]
    hooks = {
        (cls, name): vars(cls)[name]
        for cls, name in places
        if name in vars(cls) and (cls in _native_classes or cls in _received_classes)
    }
    for cls, name in hooks:
        delattr(cls, name)
    try:
        return make(*arguments)
    finally:
        for (cls, name), hook in hooks.items():
            setattr(cls, name, hook)


def _set_class_state(cls: type, state: tuple[Callable[[type, Any], object], Any]) -> None:
    """A class that comes back must not have its attributes and methods replaced by copies."""
    if cls not in _native_classes:
        _received_classes.add(cls)
        set_state, attributes = state
        set_state(cls, attributes)


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of the code, and of the functions and classes within it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def dump(value: object) -> bytes:
    return Pickler().dumps(value)


def answer(run: Callable[[Call], Any], call: Call, node: str) -> Reply:
    try:
        return Reply(call.id, Outcome.RETURNED, _ReplyPickler().dumps(run(call)))
    except Broken as error:
        return Reply(call.id, Outcome.BROKEN, str(error).encode(errors="backslashreplace"))
    except BaseException as error:  # Even SystemExit is the call's outcome, and not the host's.
        below_us = error.__traceback__ and error.__traceback__.tb_next
        text, pickled = "".join(traceback.format_exception(type(error), error, below_us)), b""
        with suppress(Exception):
            pickled = _ReplyPickler().dumps(error)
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
        return WorkerLost(reply.payload.decode())
    pickled, text, node = pickle.loads(reply.payload)
    remote = RemoteError(text, node)
    with suppress(BaseException):  # Its class may exist only on the host, or refuse the arguments that it kept.
        if isinstance(error := pickle.loads(pickled), BaseException):
            error.__cause__ = remote
            return error
    return remote

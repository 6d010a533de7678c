"""Keeps a copy of the client's `__main__` on each host of an Executor, as a forked worker would have.

The script is never run again, since it may have no guard, or no file. A call names the functions and classes of
`__main__`, as with `pickle`. The globals that it can reach and that have not yet been sent go ahead of it, pickled
together as one *definition*, which each host loads once. So they last for the host's life, with what calls do to them.
"""

import dis
import functools
import hashlib
import io
import pickle
import pkgutil
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Container
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, NewType

from packhorse.soa import pickling
from packhorse.soa.executor import user_modules
from packhorse.soa.link import Link, Shared
from packhorse.soa.messages import Kind

_CODE = (FunctionType, type, ModuleType)
_LOCKS: dict[type, Callable[[], object]] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
}
_MISSING = object()


def _main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class _Usage(NamedTuple):
    names: frozenset[str]
    assigned: frozenset[str]
    dynamic: bool
    """Whether it looks globals up by computed names, and so may reach any."""


@functools.lru_cache(maxsize=1024)
def _usage(code: CodeType) -> _Usage:
    steps = {(step.opname, step.argval) for step in pickling.instructions(code) if step.opcode in dis.hasname}
    assigned = {name for operation, name in steps if operation in ("STORE_GLOBAL", "DELETE_GLOBAL")}
    names = assigned | {name for operation, name in steps if operation in ("LOAD_GLOBAL", "LOAD_NAME")}
    own_module = {"sys", "__name__"} <= names and ("LOAD_ATTR", "modules") in steps
    return _Usage(frozenset(names), frozenset(assigned), own_module or bool(names & {"globals", "eval", "exec"}))


class _Reduced:
    """Arrives as what `function` returns there."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


class _CallPickler(pickling.Pickler):
    """Leaves the globals of `__main__` out, and notes which of them are needed."""

    def __init__(self, own_name: str = "") -> None:
        super().__init__()
        self._own_name = own_name
        self.named: set[str] = set()
        self.usages: list[_Usage] = []

    def reducer_override(self, value: Any) -> Any:
        if (name := pickling.name_in_main(value)) and self.may_name(name):
            self.named.add(name)
            return NotImplemented
        if isinstance(value, pickling.CachedFunction) and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        reduction = super().reducer_override(value)
        if reduction is NotImplemented or not isinstance(value, FunctionType):
            return reduction
        if value.__globals__ is not _main_globals():
            return reduction
        make, (code, _, *rest), (attributes, slots), _, _, set_state = reduction
        self.usages.append(usage := _usage(code))
        state = set_state, (attributes, slots | {"__globals__": {}}), self.globals_for(usage)
        return make, (code, _Reduced(_main_globals), *rest), state, None, None, _set_function_state

    def may_name(self, name: str) -> bool:
        return name != self._own_name

    def globals_for(self, _usage: _Usage) -> list[_Reduced]:
        return []


class _GlobalPickler(_CallPickler):
    """Pickles one global, including some kinds that a fork would copy and `pickle` refuses."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        if type(value) is threading.local:
            return threading.local, ()
        if type(value) is weakref.WeakKeyDictionary:  # `singledispatch` has one.
            return weakref.WeakKeyDictionary, (), None, None, iter(value.items())
        if type(value) is NewType:
            return NewType, (vars(value)["__name__"], vars(value)["__supertype__"])
        return super().reducer_override(value)


class _Global(NamedTuple):
    value: object
    stand_in: object
    """What is pickled for it."""
    digest: bytes
    reaches: set[str]


class _DefinitionPickler(_GlobalPickler):
    """Pickles new globals, and refers to earlier ones, so that objects that are one in the client stay one."""

    def __init__(self, new: dict[str, _Global], earlier: dict[int, tuple[Shared, str]]) -> None:
        super().__init__()
        self._new, self._earlier = new, earlier
        self.parents: set[Shared] = set()

    def may_name(self, _name: str) -> bool:
        return False

    def persistent_id(self, value: object) -> tuple[int, str] | None:
        if id(value) not in self._earlier:
            return None
        definition, name = self._earlier[id(value)]
        self.parents.add(definition)
        return definition.number, name

    def globals_for(self, usage: _Usage) -> list[_Reduced]:
        """Loading can run a function, such as `__setstate__`, so its globals arrive with it."""
        return [_Reduced(_lend, name, self._new[name].stand_in) for name in usage.names if name in self._new]


class Original:
    """The client's side. One thread may use it at a time."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._sent: dict[str, tuple[_Global, Shared]] = {}
        self._assigned: set[str] = set()
        self._imported = user_modules.importable_objects()

    def dump(self, value: object) -> tuple[bytes, Collection[Shared]]:
        """The value's pickle, and the definitions that a host must load first."""
        pickler = _CallPickler()
        payload = pickler.dumps(value)
        if not pickler.named and not pickler.usages:
            return payload, ()
        # The globals that a lambda reads are like its closure, so changes in place count too.
        watched = {name for usage in pickler.usages for name in usage.names}
        reached, new = self._reach(self._reaches(pickler), watched)
        if new:
            self._define(new)
        return payload, {self._sent[name][1] for name in reached if name in self._sent}

    def _reaches(self, pickler: _CallPickler) -> set[str]:
        names = set(pickler.named)
        for usage in pickler.usages:
            names |= usage.names
            self._assigned |= usage.assigned
            if usage.dynamic:
                everything = {name for name in _main_globals() if not name.startswith("__")}
                self._assigned |= everything - names  # These are only guesses, so none is missed if it cannot travel.
                names |= everything
        return names

    def _reach(self, pending: set[str], watched: set[str]) -> tuple[set[str], dict[str, _Global]]:
        """All the names that those lead to, and the globals among them that are new or have changed."""
        reached, new, errors = set[str](), {}, {}
        while pending:
            reached.add(name := pending.pop())
            found = self._sent[name][0] if name in self._sent else None
            value = _main_globals().get(name, found.value if found else _MISSING)
            if value is _MISSING or name == "__builtins__":
                continue
            if not found or found.value is not value or (name in watched and not isinstance(value, _CODE)):
                try:
                    now = self._examine(name, value)
                except Exception as error:
                    errors[name] = error
                    continue
                if not found or found.value is not value or found.digest != now.digest:
                    found = new[name] = now
            pending |= found.reaches - reached
        for name, problem in errors.items():
            if name not in self._assigned:  # Otherwise the host makes its own, as an initializer does.
                problem.add_note(f"The call uses the global `{name}`. Have an initializer make it on each host.")
                raise problem
        return reached, new

    def _examine(self, name: str, value: object) -> _Global:
        origin = self._imported.get(id(value))
        stand_in = _Reduced(pkgutil.resolve_name, f"{origin.module}:{origin.name}") if origin else value
        pickler = _GlobalPickler(name)
        digest = hashlib.sha256(pickler.dumps(stand_in)).digest()
        return _Global(value, stand_in, digest, self._reaches(pickler))

    def _define(self, new: dict[str, _Global]) -> None:
        earlier = {
            id(sent.value): (definition, name)
            for name, (sent, definition) in self._sent.items()
            if not isinstance(sent.value, (ModuleType, *user_modules.ATOMS))
        }
        for name, each in new.items():
            if name in self._sent and self._sent[name][0].value is each.value:  # It was changed in place.
                earlier.pop(id(each.value), None)
        pickler = _DefinitionPickler(new, earlier)
        payload = pickler.dumps({name: each.stand_in for name, each in new.items()})
        definition = self._link.share(Kind.DEFINITION, payload, list(pickler.parents))
        self._sent |= {name: (each, definition) for name, each in new.items()}


class Copy:
    """A host's side."""

    def __init__(self) -> None:
        sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
        self._loaded: dict[int, dict[str, Any]] = {}

    def keep_only(self, numbers: Container[int]) -> None:
        self._loaded = {number: values for number, values in self._loaded.items() if number in numbers}

    def bind(self, number: int, payload: bytes) -> None:
        """Give the globals the values in this definition, except those that this host has assigned itself."""
        if number not in self._loaded:
            self._loaded[number] = _DefinitionUnpickler(payload, self._loaded).load()
        own = _main_globals()
        for name, value in self._loaded[number].items():
            if own.get(name, _MISSING) is _bound.get(name, _MISSING):
                own[name] = _bound[name] = value


_bound: dict[str, object] = {}
"""On a host, the value that the client last gave each global."""


class _DefinitionUnpickler(pickle.Unpickler):
    def __init__(self, payload: bytes, loaded: dict[int, dict[str, Any]]) -> None:
        super().__init__(io.BytesIO(payload))
        self._loaded = loaded

    def persistent_load(self, reference: tuple[int, str]) -> Any:
        number, name = reference
        return self._loaded[number][name]


def _lend(name: str, value: object) -> None:
    if name not in _main_globals():
        _main_globals()[name] = _bound[name] = value


def _set_function_state(function: FunctionType, state: tuple[Any, ...]) -> None:
    set_state, own_state, _lent = state
    set_state(function, own_state)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    cached: Callable[..., Any] = functools.lru_cache(**parameters)(function)
    return cached

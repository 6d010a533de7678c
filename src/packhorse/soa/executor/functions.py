"""An Executor's calls: how its client sends them, and how a host sets itself up and runs them."""

import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from packhorse.soa import pickling
from packhorse.soa.executor import inheritance, namespace, user_modules
from packhorse.soa.link import Link, Shared
from packhorse.soa.messages import Call, Kind, Share


class Sender:
    """The client's side. Hosts get its state as it is at the first call, which is when a process pool forks."""

    def __init__(self, link: Link, initializer: Callable[..., object] | None, initargs: Sequence[Any]) -> None:
        self._link, self._initializer, self._initargs = link, initializer, initargs
        self._environment, self._folder = dict(os.environ), os.getcwd()
        self._lock = threading.RLock()
        self._main: namespace.Original | None = None
        self._set_up: set[Shared] = set()

    def submit(self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Future[Any]:
        return self._link.submit(lambda: self._dump((function, arguments, keywords)))

    def prepare_map(self, function: Callable[..., Any]) -> Shared:
        self._link.check_open()
        payload, needs = self._dump(function)
        return self._link.share(Kind.FUNCTION, payload, needs)

    def submit_chunk(self, function: Shared, chunk: tuple[tuple[Any, ...], ...]) -> Future[Any]:
        def dump() -> tuple[bytes, set[Shared]]:
            payload, needs = self._dump((function.number, chunk, None))
            return payload, needs | function.with_parents

        return self._link.submit(dump)

    def _dump(self, value: object) -> tuple[bytes, set[Shared]]:
        with self._lock:
            self._main = self._main or self._begin()
            payload, needs = self._main.dump(value)
        return payload, needs | self._set_up

    def _begin(self) -> namespace.Original:
        """Share the calls that set a host up. It makes them in this order, each after the definitions that it needs."""
        link, settings = self._link, inheritance.Settings(self._environment, self._folder)
        main, changes = namespace.Original(link), user_modules.Changes()
        needs = {link.share(Kind.SETTINGS, pickling.dump((settings.adopt, ())))}
        for module, name, value in user_modules.changed_globals():
            with suppress(Exception):  # Such as a connection, which a host's own copy of the module opens anew.
                payload, definitions = main.dump(value)
                changes.setdefault(module, {})[name] = payload
                needs |= definitions
        needs.add(link.share(Kind.SETTINGS, pickle.dumps((user_modules.apply, [changes]))))
        if self._initializer is not None:
            payload, definitions = main.dump((self._initializer, self._initargs))
            needs |= {*definitions, link.share(Kind.INITIALIZER, payload)}
        self._set_up = needs
        return main


class Runner:
    """A host's side. `shares` is filled by the thread that listens to the broker."""

    def __init__(self, shares: dict[int, Share]) -> None:
        self._shares, self._main = shares, namespace.Copy()
        self._loaded: set[int] = set()
        self._latest_needs: tuple[int, ...] = ()
        self._failure = ""

    def __call__(self, call: Call) -> Any:
        if self._failure:
            raise pickling.Broken(self._failure)
        try:
            if call.needs != self._latest_needs:
                self._prepare(call.needs)
            function, arguments, keywords = pickle.loads(call.payload)
            if keywords is not None:
                return function(*arguments, **keywords)
            function = pickle.loads(self._shares[function].payload)
            return [function(*each) for each in arguments]
        finally:
            with suppress(Exception):  # The call may have closed or replaced them.
                sys.stdout.flush()
                sys.stderr.flush()

    def _prepare(self, needs: tuple[int, ...]) -> None:
        self._latest_needs = ()
        for number in [number for number in self._loaded if number not in self._shares]:
            self._loaded.remove(number)
            self._main.forget(number)
        for number in needs:
            share = self._shares[number]
            if share.kind is Kind.DEFINITION:
                self._main.bind(number, share.payload)
            elif share.kind is not Kind.FUNCTION and number not in self._loaded:
                self._set_up(share)
            self._loaded.add(number)
        self._latest_needs = needs

    def _set_up(self, share: Share) -> None:
        try:
            function, arguments = pickle.loads(share.payload)
            function(*arguments)
        except BaseException as error:
            traceback.print_exc()
            what = "The initializer" if share.kind is Kind.INITIALIZER else "Setting up a host"
            self._failure = f"{what} failed on {os.environ['PACKHORSE_NODE']}: {type(error).__name__}: {error}"
            raise pickling.Broken(self._failure) from None

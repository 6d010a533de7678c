"""An Executor's calls: how its client sends them, and how a host sets itself up and runs them.

A call is `(function, arguments, keywords)`, or for a chunk of `map`, `(number of the function's share, chunk, None)`.
"""

import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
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

    def dump(self, value: object, function: Shared | None = None) -> tuple[bytes, Sequence[Shared]]:
        """The value's payload, and the shares that it needs. A function of `map` needs the host's set-up already."""
        with self._lock:
            if self._main is None:
                self._main, self._set_up = self._begin()
            payload, definitions = self._main.dump(value)
        return payload, (function or self._set_up, *definitions)

    def _begin(self) -> tuple[namespace.Original, Shared]:
        """Share the calls that set a host up. It makes them in this order, each after the definitions that it needs."""
        link, settings = self._link, inheritance.Settings(self._environment, self._folder)
        main, changes = namespace.Original(link), user_modules.Changes()
        needs = [link.share(Kind.SETTINGS, pickling.dump((settings.adopt, ())))]
        for module, name, value in user_modules.changed_globals():
            with suppress(Exception):  # Such as a connection, which a host's own copy of the module opens anew.
                payload, definitions = main.dump(value)
                changes.setdefault(module, {})[name] = payload
                needs += definitions
        last = link.share(Kind.SETTINGS, pickle.dumps((user_modules.apply, [changes])), needs)
        if self._initializer is not None:
            payload, definitions = main.dump((self._initializer, self._initargs))
            last = link.share(Kind.INITIALIZER, payload, [last, *definitions])
        return main, last


class Runner:
    """A host's side. `shares` is filled by the thread that listens to the broker."""

    def __init__(self, shares: dict[int, Share]) -> None:
        self._shares, self._main = shares, namespace.Copy()
        self._set_up_by: set[int] = set()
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
        self._main.keep_only(self._shares)
        for number in needs:
            share = self._shares[number]
            if share.kind is Kind.DEFINITION:
                self._main.bind(number, share.payload)
            elif share.kind is not Kind.FUNCTION and number not in self._set_up_by:
                self._set_up_by.add(number)
                self._set_up(share)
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

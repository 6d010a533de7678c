"""The built-in tests. Each module here defines one as `BUILT_IN`, and nothing else needs to know of it.

The head imports them all to list them, so a probe imports what is slow to load only when it runs.
"""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packhorse.diagnostics.probing import BuiltIn


@cache
def by_id() -> "dict[int, BuiltIn]":
    import pkgutil

    found = (import_module(f"{__name__}.{module.name}").BUILT_IN for module in pkgutil.iter_modules(__path__))
    return dict(sorted((each.test.id, each) for each in found))

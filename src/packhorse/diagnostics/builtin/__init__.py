"""The built-in tests. Each module here defines the one whose alias it is named for, and nothing else lists it.

The head imports them all to list them, so a probe imports what is slow to load only when it runs.
"""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packhorse.diagnostics.probing import BuiltIn


@cache
def by_id() -> "dict[int, BuiltIn]":
    import pkgutil

    found = (pkgutil.resolve_name(f"{__name__}.{each.name}:{each.name}") for each in pkgutil.iter_modules(__path__))
    return dict(sorted((each.test.id, each) for each in found))

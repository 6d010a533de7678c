"""Finds the Python plugins that the parameter TaskPlugin names."""

from collections.abc import Iterable
from contextlib import suppress

from packhorse.model.errors import InvalidRequest

GROUP = "packhorse.plugins"
FUNCTIONS = ("pre_launch_priv", "pre_launch", "post_term")


def load(name: str) -> object:
    from importlib.metadata import entry_points  # Slow to import, and most clusters have no plugin.

    if not (entries := entry_points(group=GROUP, name=name)):
        raise InvalidRequest(f"no plugin named {name} is installed")
    try:
        plugin = entries[name].load()
    except Exception as error:
        raise InvalidRequest(f"the plugin {name} cannot be loaded: {error!r}") from None
    if not any(hasattr(plugin, each) for each in (*FUNCTIONS, "options")):
        raise InvalidRequest(f"the plugin {name} has none of {', '.join(FUNCTIONS)} and options")
    return plugin


def options(names: Iterable[str]) -> dict[str, str]:
    """The submit options that these plugins add, with their help. One that this machine lacks adds none."""
    found: dict[str, str] = {}
    for name in names:
        with suppress(InvalidRequest):
            found |= getattr(load(name), "options", {})
    return found

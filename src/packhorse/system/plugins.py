"""Finds the Python plugins that the parameter TaskPlugin names."""

from collections.abc import Iterable

from packhorse.model.errors import InvalidRequest

GROUP = "packhorse.plugins"
FUNCTIONS = ("pre_launch_priv", "pre_launch", "post_term")


def load(name: str) -> object:
    from importlib.metadata import entry_points  # Slow to import, and most clusters have no plugin.

    for entry in entry_points(group=GROUP, name=name):
        try:
            plugin = entry.load()
        except Exception as error:
            raise InvalidRequest(f"the plugin {name} cannot be loaded: {error!r}") from None
        if not any(hasattr(plugin, each) for each in (*FUNCTIONS, "options")):
            raise InvalidRequest(f"the plugin {name} has none of {', '.join(FUNCTIONS)} and options")
        return plugin
    raise InvalidRequest(f"no plugin named {name} is installed")


def options(names: Iterable[str]) -> dict[str, str]:
    """The submit options that these plugins add, with their help. One that this machine lacks adds none."""
    found: dict[str, str] = {}
    for name in names:
        try:
            found |= getattr(load(name), "options", {})
        except InvalidRequest:
            continue
    return found

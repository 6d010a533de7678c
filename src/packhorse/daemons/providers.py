"""The providers of node pools. Each half is imported when it is needed, as a process uses at most one."""

from collections.abc import Callable
from pkgutil import resolve_name
from types import ModuleType

from msgspec import Struct

from packhorse.model.api.node_pools import Pool, Provider


class Halves(Struct, frozen=True):
    on_the_head: str
    """A `Provider` class."""
    on_a_node: str
    """A module whose `read` returns the machine's `Grant`, and whose `PREFIXES` begin the variables to hide."""

    def provider(self, pool: Pool) -> Provider:
        kind: Callable[[Pool], Provider] = resolve_name(self.on_the_head)
        return kind(pool)

    def grants(self) -> ModuleType:
        module: ModuleType = resolve_name(self.on_a_node)
        return module


PROVIDERS = {"slurm": Halves("packhorse.slurm.pool.provider:Slurm", "packhorse.slurm.pool.grant")}

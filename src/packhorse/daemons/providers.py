"""The providers of node pools. Each half is imported when it is needed, as a process uses at most one."""

from msgspec import Struct


class Halves(Struct, frozen=True):
    on_the_head: str
    """A `Provider` class."""
    on_a_node: str
    """A module whose `read` returns the machine's `Grant`, and whose `PREFIXES` begin the variables to hide."""


PROVIDERS = {"slurm": Halves("packhorse.slurm.pool.provider:Slurm", "packhorse.slurm.pool.grant")}
ON_THE_HEAD = {name: halves.on_the_head for name, halves in PROVIDERS.items()}

"""Which of this machine's cores a node offers, and how busy they are."""

import sys

import psutil

from packhorse.model.api.summaries import MachineUse
from packhorse.model.protocol.messages import Core


def offered(physical: list[Core], count: int, position: int = 0) -> tuple[Core, ...]:
    """Physical cores if there are enough, else hardware threads, which repeat if even those are too few.

    Node managers that share the machine pass their `position`, so that they take different cores while there are any.
    """
    threads = [Core(cpu, core.socket, (cpu,)) for core in physical for cpu in core.cpus]
    real = physical if count <= len(physical) else threads
    chosen = [real[(position * count + index) % len(real)] for index in range(count)]
    if count > len(real):
        chosen = [Core(index, core.socket, core.cpus) for index, core in enumerate(chosen)]
    return tuple(sorted(chosen, key=lambda core: core.id))


def measure() -> MachineUse:
    """The load and the memory in use, whoever is using them."""
    memory = psutil.virtual_memory()
    # Windows keeps no load average. The count of busy CPUs is the nearest thing.
    load = sum(psutil.cpu_percent(0.1, percpu=True)) / 100 if sys.platform == "win32" else psutil.getloadavg()[0]
    return MachineUse(load, (memory.total - memory.available) // 2**20)

"""How busy this machine is, whoever is using it."""

import sys

from packhorse.model.api.summaries import MachineUse


def measure() -> MachineUse:
    import psutil

    memory = psutil.virtual_memory()
    if sys.platform == "win32":  # It keeps no load average. The count of busy CPUs is the nearest thing.
        load = sum(psutil.cpu_percent(0.1, percpu=True)) / 100
    else:
        load = psutil.getloadavg()[0]
    return MachineUse(load, (memory.total - memory.available) // 2**20)

"""How busy this machine is, whoever is using it."""

from packhorse.model.summaries import MachineUse


def measure() -> MachineUse:
    import psutil

    memory = psutil.virtual_memory()
    return MachineUse(psutil.getloadavg()[0], (memory.total - memory.available) // 2**20)

"""What this machine has to offer."""

import math
import os
import secrets
from contextlib import suppress
from pathlib import Path

import psutil

from packhorse.model.protocol.messages import Core, Gpu, Hardware
from packhorse.node.machine import offered
from packhorse.node.posix.cgroups.cgroups import own_cgroup


def hardware(cores: int | None = None, position: int = 0, gpus: tuple[Gpu, ...] = ()) -> Hardware:
    """The physical cores within this process's affinity and quota, or else any number of `cores`."""
    physical = _physical_cores()
    count = cores or min(_quota() or len(physical), len(physical))
    return Hardware(offered(physical, count, position if cores else 0), psutil.virtual_memory().total // 2**20, gpus)


def incarnation(folder: Path) -> str:
    """Stays the same for as long as the spools in `folder` can be trusted to be complete."""
    marker = folder / "identity"
    if not marker.exists():
        marker.write_text(secrets.token_hex(8))
    return f"{marker.read_text()}/{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"


def room_for_processes() -> int:
    return min(int(Path("/proc/sys/kernel", name).read_text()) for name in ("pid_max", "threads-max"))


def _physical_cores() -> list[Core]:
    threads: dict[tuple[int, str], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        try:
            key = int((topology / "physical_package_id").read_text()), (topology / "thread_siblings_list").read_text()
        except (OSError, ValueError):
            key = 0, str(cpu)
        threads.setdefault(key, []).append(cpu)
    return [Core(cpus[0], socket, tuple(cpus)) for (socket, _), cpus in threads.items()]


def _quota() -> int | None:
    """The CPU limit of a container or a service, in whole cores."""
    own = own_cgroup()
    limits = [[folder / "cpu.max"] for folder in (own, *own.parents)] if own else []
    limits.append([Path("/sys/fs/cgroup/cpu", name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")])
    found = []
    for files in limits:
        with suppress(OSError, ValueError):  # No such file, or "max".
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                found.append(math.ceil(quota / period))
    return min(found, default=None)

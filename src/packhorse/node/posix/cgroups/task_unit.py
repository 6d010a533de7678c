"""Under systemd, tasks live in a unit of their own, which the node manager starts and which outlasts it.

In the node manager's unit, they would keep it from starting again: a cgroup that passes controllers on takes no
process. Nor would anything end them at shutdown before the file systems that they use are gone.
"""

from contextlib import suppress
from pathlib import Path

from packhorse.node.posix.cgroups import cgroups
from packhorse.system import systemd

_PROPERTIES = [
    "Delegate=yes",
    "TasksMax=infinity",
    "OOMPolicy=continue",
    "KillSignal=SIGKILL",  # The node manager has given them their grace period.
    "After=network.target remote-fs.target autofs.service nss-user-lookup.target",
    "Before=packhorse-node.service packhorse-head.service",
]


def settle(folder: Path) -> None:
    """Have the node make its cgroups in that unit, unless it still has some elsewhere."""
    if not systemd.runs_this_process() or cgroups.own_cgroup() is None:
        return
    keeper = systemd.keep_unit(cgroups.root_name(folder), f"Packhorse's tasks, of {folder}", _PROPERTIES)
    if keeper and (unit := cgroups.own_cgroup(pid=keeper)):
        with suppress(OSError):  # The node will then say which limits it cannot enforce.
            if unit.name != cgroups.LEAF:
                (unit := unit / cgroups.LEAF).mkdir(exist_ok=True)
                cgroups.write(str(unit), "cgroup.procs", keeper)
            cgroups.node_root(folder, beside=unit)

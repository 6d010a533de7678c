"""Tells which of the state folders in a home folder is this machine's.

Machines that share a home folder each have a cluster, in a folder that has the machine's name. But a laptop changes its
name, and clones have one machine id. So a folder also holds a record of the machine that last ran its cluster.
"""

import os
from contextlib import suppress
from itertools import chain, count

import msgspec
from msgspec import Struct

from packhorse.system.host_names import host_name

_RECORD = "machine.json"
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "afs", "9p", "fuse.", "panfs")


class Boot(Struct, frozen=True):
    """One machine, from its start to its end."""

    id: str
    machine_id: str
    namespace: int
    """The namespace of its host name, which sets a container apart. Outside containers, a boot does not change it."""


class Machine(Struct, frozen=True):
    name: str
    boot: Boot
    cards: frozenset[str]
    """The addresses that its network cards were made with, which differ between clones."""
    on_network: bool
    """Whether it reaches the state folder over a network."""


def own_folder(root: str) -> str:
    """The name of this machine's state folder, which need not exist yet."""
    name, boot = host_name(), _this_boot()
    if _runs_in(boot, _recorded(f"{root}/{name}"), f"{root}/{name}"):
        return name
    try:
        names = sorted(os.listdir(root), key=lambda each: (each != name, each))
    except OSError:
        return name
    known = {each: machine for each in names if (machine := _recorded(f"{root}/{each}") or _inferred(root, each))}
    running = (each for each in known if _runs_in(boot, known[each], f"{root}/{each}"))
    named = (each for each in known if known[each].name == name)
    renamed = (each for each in known if _was_this_machine(known[each], boot, f"{root}/{each}"))
    # Another machine may have had this name, and kept the folder.
    unused = (each for each in chain([name], (f"{name}-{n}" for n in count(2))) if each not in known)
    return next(chain(running, named, renamed, unused))


def claim(state: str) -> None:
    """Record that the folder is this machine's, under the name that it has now."""
    from pathlib import Path

    from packhorse.system.files import write_private

    machine = Machine(host_name(), _this_boot(), _cards(), is_on_network(state))
    if machine != _recorded(state):
        with suppress(OSError):  # A cluster must start on a full disk too.
            write_private(Path(state, _RECORD), msgspec.json.encode(machine))


def is_on_network(path: str) -> bool:
    target, longest, kind = os.path.realpath(path) + "/", -1, ""
    for line in _read("/proc/self/mounts").splitlines():
        _, mount, system = line.split()[:3]
        mount = mount.replace("\\040", " ").rstrip("/") + "/"
        if target.startswith(mount) and len(mount) >= longest:
            longest, kind = len(mount), system
    return kind.startswith(_NETWORK_FILE_SYSTEMS)


def lock_holder(path: str) -> int | None:
    """The pid in a daemon's lock, if that is held. It is 0 for the moment in which the daemon is starting."""
    import fcntl

    with suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(lock.read() or 0)
    return None


def _was_this_machine(machine: Machine, boot: Boot, state: str) -> bool:
    if (machine.boot.machine_id, machine.boot.namespace) != (boot.machine_id, boot.namespace):
        return False
    if machine.boot.id == boot.id:
        return True
    if _daemons(state):  # No process outlives a boot.
        return False
    if machine.on_network or is_on_network(state):
        return bool(machine.cards & _cards())
    return True


def _recorded(state: str) -> Machine | None:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(_read(f"{state}/{_RECORD}"), type=Machine)
    return None


def _inferred(root: str, name: str) -> Machine | None:
    """What a state folder without a record shows of its machine."""
    state, boot = f"{root}/{name}", _this_boot()
    if not os.path.exists(f"{state}/start.lock"):
        return None
    if boot.namespace not in map(_namespace, _daemons(state)):
        boot = Boot("", boot.machine_id, boot.namespace)
    return Machine(name, boot, frozenset(), os.path.islink(f"{state}/run"))


def _daemons(state: str) -> list[int]:
    with suppress(OSError):
        locks = (f"{state}/run/{name}" for name in os.listdir(f"{state}/run") if name.endswith(".lock"))
        return [pid for pid in map(lock_holder, locks) if pid is not None]
    return []


def _runs_in(boot: Boot, machine: Machine | None, state: str) -> bool:
    return machine is not None and machine.boot == boot and not os.path.exists(f"{state}/stopped")


def _this_boot() -> Boot:
    return Boot(_read("/proc/sys/kernel/random/boot_id"), _read("/etc/machine-id"), _namespace("self"))


def _namespace(pid: int | str) -> int:
    with suppress(OSError):
        return os.stat(f"/proc/{pid}/ns/uts").st_ino
    return 0


def _cards() -> frozenset[str]:
    with suppress(OSError):
        devices = (f"/sys/class/net/{name}" for name in os.listdir("/sys/class/net"))
        real = (each for each in devices if os.path.exists(f"{each}/device"))
        return frozenset(_read(f"{each}/address") for each in real if _read(f"{each}/addr_assign_type") == "0")
    return frozenset()


def _read(path: str) -> str:
    with suppress(OSError), open(path, "rb") as file:
        return file.read().decode(errors="replace").strip()
    return ""

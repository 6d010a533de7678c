"""What this machine has to offer. A CPU's number is its bit in its processor group, plus 64 for each group before."""

import ctypes
import struct
from collections.abc import Iterator
from ctypes import wintypes

import psutil

from packhorse.model.protocol.messages import Core, Gpu, Hardware
from packhorse.model.spec.systems import THIS_SYSTEM
from packhorse.node.machine import offered

GROUP_SIZE = 64
GROUP_AFFINITY = struct.Struct("NH6x")

_CORE, _PACKAGE = 0, 3
_GROUP_COUNT_AT, _MASKS_AT = 30, 32
_kernel = ctypes.WinDLL("kernel32", use_last_error=True)


def hardware(cores: int | None = None, gpus: tuple[Gpu, ...] = ()) -> Hardware:
    """The physical cores, or else any number of `cores`."""
    sockets = {cpu: socket for socket, cpus in enumerate(_processors(_PACKAGE)) for cpu in cpus}
    physical = [Core(cpus[0], sockets.get(cpus[0], 0), cpus) for cpus in _processors(_CORE)]
    memory_mb = psutil.virtual_memory().total // 2**20
    return Hardware(offered(physical, cores or len(physical)), memory_mb, gpus, THIS_SYSTEM)


def has_several_groups() -> bool:
    return bool(_kernel.GetActiveProcessorGroupCount() & 0xFFFF > 1)


def _processors(relation: int) -> Iterator[tuple[int, ...]]:
    """The CPUs of each core or package, from a list of SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX."""
    size = wintypes.DWORD()
    _kernel.GetLogicalProcessorInformationEx(relation, None, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    if not _kernel.GetLogicalProcessorInformationEx(relation, buffer, ctypes.byref(size)):
        raise ctypes.WinError(ctypes.get_last_error())
    rest = buffer.raw[: size.value]
    while rest:
        (length,), (groups,) = struct.unpack_from("I", rest, 4), struct.unpack_from("H", rest, _GROUP_COUNT_AT)
        masks = GROUP_AFFINITY.iter_unpack(rest[_MASKS_AT : _MASKS_AT + groups * GROUP_AFFINITY.size])
        yield tuple(group * GROUP_SIZE + bit for mask, group in masks for bit in range(GROUP_SIZE) if mask >> bit & 1)
        rest = rest[length:]

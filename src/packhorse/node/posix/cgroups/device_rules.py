"""Bars devices to a cgroup of version 2, which has no file for that and takes a BPF program instead."""

import ctypes
import os
import struct
from collections.abc import Iterable

from packhorse.system import syscalls

_LOAD_PROGRAM, _ATTACH_PROGRAM = 5, 8
_DEVICE_PROGRAM, _ON_DEVICE_ACCESS = 15, 6
_BESIDE_OTHERS = 2  # The rules of the service manager go on applying.
_CHARACTER_DEVICE = 2

_LOAD_WORD, _AND, _SKIP_UNLESS_EQUAL, _MOVE, _EXIT = 0x61, 0x57, 0x55, 0xB7, 0x95
_ANSWER, _REQUEST, _KIND, _MAJOR, _MINOR = range(5)  # Registers.


def bar(cgroup: str, devices: Iterable[int]) -> None:
    """`devices` are the numbers of character devices. The rules last as long as the cgroup."""
    code = b"".join(_program(devices))
    instructions, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(1)
    addresses = ctypes.addressof(instructions), ctypes.addressof(licence)
    program = syscalls.bpf(_LOAD_PROGRAM, struct.pack("=IIQQ", _DEVICE_PROGRAM, len(code) // 8, *addresses))
    try:
        folder = os.open(cgroup, os.O_RDONLY)
        try:
            syscalls.bpf(_ATTACH_PROGRAM, struct.pack("=IIII", folder, program, _ON_DEVICE_ACCESS, _BESIDE_OTHERS))
        finally:
            os.close(folder)
    finally:
        os.close(program)


def _program(devices: Iterable[int]) -> Iterable[bytes]:
    for word, register in enumerate((_KIND, _MAJOR, _MINOR)):
        yield _instruction(_LOAD_WORD, register, source=_REQUEST, offset=4 * word)
    yield _instruction(_AND, _KIND, value=0xFFFF)  # The upper half says how it is to be opened.
    for device in devices:
        yield _instruction(_SKIP_UNLESS_EQUAL, _KIND, offset=4, value=_CHARACTER_DEVICE)
        yield _instruction(_SKIP_UNLESS_EQUAL, _MAJOR, offset=3, value=os.major(device))
        yield _instruction(_SKIP_UNLESS_EQUAL, _MINOR, offset=2, value=os.minor(device))
        yield _instruction(_MOVE, _ANSWER, value=False)
        yield _instruction(_EXIT)
    yield _instruction(_MOVE, _ANSWER, value=True)
    yield _instruction(_EXIT)


def _instruction(operation: int, target: int = 0, *, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("<BBhi", operation, source << 4 | target, offset, value)

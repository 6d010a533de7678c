"""Carries what an Executor's calls and their subprocesses write to the client's own standard streams."""

import os
import select
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from io import TextIOWrapper

from packhorse.soa.executor import output_relay
from packhorse.soa.messages import FULL_BYTES, Output

_LONGEST_LINE = 2**16


class Capture:
    """A host's standard streams, as pipes that a relay process empties. One thread may use it at a time."""

    def __init__(self, broker: int) -> None:
        from packhorse.system import syscalls  # Hosts on Windows import this module too.

        self._pipes = {descriptor: os.pipe() for descriptor in (1, 2)}
        self._readers = [reader for reader, _ in self._pipes.values()]
        self._memory = syscalls.memfd_create("output")
        descriptors = [broker, self._memory, *self._readers]
        self._relay = subprocess.Popen(
            [sys.executable, "-I", "-S", output_relay.__file__, *map(str, descriptors)],
            bufsize=0,  # A buffer would hide the next notice from `select`.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=descriptors,
        )
        assert self._relay.stdin and self._relay.stdout
        self._requests, self._answers = self._relay.stdin, self._relay.stdout
        self._held = dict.fromkeys(self._pipes, b"")

    def begin(self) -> None:
        for descriptor, (_, writer) in self._pipes.items():
            os.dup2(writer, descriptor)
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)

    def fileno(self) -> int:
        """The descriptor that is readable when there is output to take."""
        return self._answers.fileno()

    def take(self, *, whole_lines: bool) -> Iterator[Output]:
        """All that has been written. Keeping a line's start back keeps other hosts' output out of its middle."""
        # The relay gives notice before it reads, so in this order of looking nothing can be missed between the two.
        if select.select(self._readers, [], [], 0)[0] or select.select([self], [], [], 0)[0]:
            for descriptor, data in zip(self._pipes, self._fetch(), strict=True):
                self._held[descriptor] += data
        for descriptor, data in self._held.items():
            end = len(data)
            if whole_lines and end < _LONGEST_LINE:
                end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            self._held[descriptor] = data[end:]
            for start in range(0, end, FULL_BYTES):
                yield Output(descriptor, data[start : min(end, start + FULL_BYTES)])

    def _fetch(self) -> list[bytes]:
        self._requests.write(b"?")
        while (sizes := self._answers.read(output_relay.SIZES.size)) == output_relay.NOTICE:
            pass
        if not sizes:
            os._exit(1)  # Without the relay a call could block for ever. Another host takes our place.
        with open(self._memory, "rb", closefd=False) as file:
            file.seek(0)
            return [file.read(size) for size in output_relay.SIZES.unpack(sizes)]

    def close(self) -> None:
        """Have the relay put what is left in the sub-task's output."""
        with suppress(OSError):
            self._requests.write(b".")
        self._relay.wait()

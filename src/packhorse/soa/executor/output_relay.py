"""The process that empties a host's output pipes. Its arguments are the descriptors that `main` takes.

A thread could not, while a library holds Python's global lock and prints. For the same reason the relay never waits
for the host to read. It writes NOTICE when it is about to read, and answers each "?" by putting what it has in a file
in memory, and writing the SIZES of that. When the host ends, the rest goes to the sub-task's own output.
"""

import os
import select
import signal
import struct
import sys
from contextlib import suppress

SIZES = struct.Struct("qq")
NOTICE = SIZES.pack(-1, -1)
_PIPE_BYTES = 2**20


def main(broker: int, memory: int, *pipes: int) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):  # They go to every process of a task, and the host may yet print.
        signal.signal(number, signal.SIG_IGN)
    held = {pipe: bytearray() for pipe in pipes}
    while True:
        select.select([0], [broker], [])  # While the broker takes no output, calls must wait, as for a pipe's reader.
        asked = 0 in select.select([0, *pipes], [], [])[0]
        if not asked and not any(held.values()):
            _tell(NOTICE)
        for pipe in select.select(pipes, [], [], 0)[0]:
            held[pipe] += os.read(pipe, _PIPE_BYTES)
        if asked:
            if os.read(0, 1) != b"?":
                break
            with open(memory, "wb", closefd=False) as file:
                file.seek(0)
                file.writelines(held.values())
                file.truncate()
            _tell(SIZES.pack(*map(len, held.values())))
            held = {pipe: bytearray() for pipe in pipes}
    sys.stderr.buffer.write(b"".join(held.values()))


def _tell(data: bytes) -> None:
    with suppress(BrokenPipeError):
        os.write(1, data)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

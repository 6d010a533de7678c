"""What a client and a node say through the splice that carries the streams of a step. The head reads none of it.

The splice may break at any moment. So data names its offset, and its sender keeps it until the other end has it.
"""

from typing import Annotated, Final, Literal

from msgspec import Meta, Struct

from packhorse.model.protocol.messages import Outcome

CHUNK_BYTES = 64 * 1024
"""The most data in one message."""
FIRST_INPUT_BYTES = 4096
"""How much of a piped input an attempt is offered before it has shown that it reads any."""
OUTPUTS: tuple["Stream", ...] = 1, 2
FROM_MPI: Final = 3
TO_MPI: Final = 4
"""Two more streams, with the messages of `model.protocol.pmi`. The node asks for the second once the first has any."""
TO_CLIENT: tuple["Stream", ...] = *OUTPUTS, FROM_MPI
ROWS_VARIABLE, COLUMNS_VARIABLE = "SLURM_PTY_WIN_ROW", "SLURM_PTY_WIN_COL"
"""The size that a task's terminal has from its start."""
RESTARTS_VARIABLE = "SLURM_RESTART_COUNT"

Stream = Literal[1, 2, 3]
InputStream = Literal[0, 4]
_Length = Annotated[int, Meta(ge=0, le=0xFFFF)]


# From the node.


class Output(Struct, tag=True, array_like=True):
    rank: int
    stream: Stream
    offset: int
    data: bytes


class Wanted(Struct, tag=True, array_like=True):
    """The node has a task's input up to `offset`, and room for one more Input."""

    rank: int
    offset: int
    stream: InputStream = 0


class Ended(Struct, tag=True, array_like=True):
    """Follows the last of a task's output."""

    rank: int
    outcome: Outcome
    exit_code: int | None = None
    signal: int = 0
    message: str = ""


class Drained(Struct, tag=True, array_like=True):
    """Answers Finish, once the node holds nothing more for the client."""


# From the client.


class Taken(Struct, tag=True, array_like=True):
    """The node may drop this stream's output up to `offset`."""

    rank: int
    stream: Stream
    offset: int


class Input(Struct, tag=True, array_like=True):
    """No data means the end of the input."""

    rank: int
    offset: int
    data: Annotated[bytes, Meta(max_length=CHUNK_BYTES)]
    stream: InputStream = 0


class Resize(Struct, tag=True, array_like=True):
    rank: int
    rows: _Length
    columns: _Length


class Forget(Struct, tag=True, array_like=True):
    """Answers Ended."""

    rank: int


class Finish(Struct, tag=True, array_like=True):
    """No task will write any more."""


ToClient = Output | Wanted | Ended | Drained
FromClient = Taken | Input | Resize | Forget | Finish

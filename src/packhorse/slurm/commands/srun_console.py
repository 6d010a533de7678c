"""Where the streams of srun's tasks come from and go to: its own streams, its terminal, or files."""

import os
import re
import select
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from packhorse.client.stdio.feed import Feed
from packhorse.model import api
from packhorse.model.protocol.streams import CHUNK_BYTES, OUTPUTS, Stream
from packhorse.model.spec import placeholders
from packhorse.slurm import requests, units
from packhorse.slurm.options import Arguments, Failure, value_of

_VARIES_BY_TASK = re.compile(r"%\d*[tnN]")


class Choices:
    """What --input, --output and --error say: `all`, `none`, a rank, or the pattern of a file's name."""

    def __init__(self, arguments: Arguments) -> None:
        values = arguments.values
        self.terminal, self.label, self.unbuffered = (name in values for name in ("pty", "label", "unbuffered"))
        if self.terminal and (rival := arguments.last_of("input", "output", "error")):
            raise Failure(f"--{rival} is incompatible with --pty")
        usual = "0" if self.terminal else "all"
        output = values.get("output") or usual
        chosen = values.get("input") or usual, output, values.get("error") or output
        self.streams = [each.lower() if each.lower() in ("all", "none") else each for each in chosen]
        self.append = value_of(arguments, "open-mode", units.parse_open_mode) or False
        self.folder = requests.workdir(arguments)

    def opened_by_tasks(self, stream: int) -> str:
        """The file that each task opens for itself. Empty if the stream passes through srun."""
        choice = self.streams[stream]
        if choice == "none":
            return os.devnull
        varies = "\\" not in choice and _VARIES_BY_TASK.search(choice.replace("%%", ""))
        return choice if varies and not (stream and self.label) else ""


class Console:
    """The streams of one step. Its methods may be called from any thread."""

    def __init__(self, choices: Choices, step: api.StepInfo) -> None:
        places = [task.node for task in step.tasks]
        self._choices, self._places, self._variables = choices, places, step.variables
        self._node_ids = {node: str(number) for number, node in enumerate(dict.fromkeys(places))}
        self._files: dict[str, int] = {}
        ranks = range(len(places))
        for choice in choices.streams:
            if choice.isdecimal() and int(choice) not in ranks:
                raise Failure(f"There is no task {choice} to attach a stream to.")
        self._sinks = {(rank, stream): self._descriptor(rank, stream) for rank in ranks for stream in OUTPUTS}
        readers = {rank: source for rank in ranks if (source := self._descriptor(rank, 0)) is not None}
        self.feed = Feed(next(iter(readers.values()), 0), readers)
        self._by_lines = not (choices.unbuffered or choices.terminal) and len(places) > 1
        self._partial: dict[tuple[int, Stream], bytes] = {}
        self._mid_line: set[tuple[int, Stream]] = set()
        self._lock = threading.Lock()

    def write(self, rank: int, stream: Stream, data: bytes) -> None:
        """Raises OSError the first time that a destination fails, and drops its output from then on."""
        if self._by_lines:
            data = self._partial.pop((rank, stream), b"") + data
            whole = data.rfind(b"\n") + 1
            if len(data) - whole < CHUNK_BYTES:
                data, self._partial[rank, stream] = data[:whole], data[whole:]
        self._emit(rank, stream, data)

    def flush(self, rank: int) -> None:
        for stream in OUTPUTS:
            self._emit(rank, stream, self._partial.pop((rank, stream), b""))
            if (rank, stream) in self._mid_line:  # Or the next label would not begin a line.
                self._emit(rank, stream, b"\n")

    def _emit(self, rank: int, stream: Stream, data: bytes) -> None:
        if data and self._choices.label and not self._choices.terminal:
            label = f"{rank:{len(str(len(self._places) - 1))}}: ".encode()
            first = b"" if (rank, stream) in self._mid_line else label
            data = first + data[:-1].replace(b"\n", b"\n" + label) + data[-1:]
            (self._mid_line.discard if data.endswith(b"\n") else self._mid_line.add)((rank, stream))
        with self._lock:
            if (sink := self._sinks[rank, stream]) is not None:
                try:
                    write_all(sink, data)
                except OSError:
                    self._sinks = {key: None if each == sink else each for key, each in self._sinks.items()}
                    raise

    def _descriptor(self, rank: int, stream: int) -> int | None:
        choice = self._choices.streams[stream]
        if self._choices.opened_by_tasks(stream):
            return None
        if choice == "all" or choice.isdecimal():
            return stream if choice == "all" or int(choice) == rank else None
        node = self._places[rank]
        own = {"SLURM_PROCID": str(rank), "SLURMD_NODENAME": node, "SLURM_NODEID": self._node_ids[node]}
        path = os.path.join(self._choices.folder, placeholders.fill_slurm_path(choice, {**self._variables, **own}))
        if stream and path in ("/dev/stdout", "/dev/stderr"):  # Opening it again could empty a batch job's output.
            return 1 if path == "/dev/stdout" else 2
        if (key := f"{bool(stream)}{path}") not in self._files:
            writing = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if self._choices.append else os.O_TRUNC)
            try:
                if stream and not os.path.exists(os.path.dirname(path)):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                self._files[key] = os.open(path, writing if stream else os.O_RDONLY, 0o666)
            except OSError as error:
                role = ("stdin", "stdout", "stderr")[stream]
                raise Failure(f"Could not open {role} file {path}: {error.strerror}") from None
        return self._files[key]


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # Another program that shares it has made it so.
            select.select([], [descriptor], [])


def window_size() -> tuple[int, int]:
    """Rows and columns."""
    for descriptor in range(3):
        with suppress(termios.error):
            return termios.tcgetwinsize(descriptor)
    return 24, 80


@contextmanager
def raw_terminal() -> Iterator[None]:
    """Every key then reaches the task's own terminal, Ctrl-C and Ctrl-Z too."""
    if not os.isatty(0):
        yield
        return
    saved = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # It has hung up.
            termios.tcsetattr(0, termios.TCSADRAIN, saved)

"""What `srun` and `salloc` share: a job that holds cores for as long as its client is there."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from msgspec import Struct
from msgspec.structs import replace

from packhorse.client.calls import Client
from packhorse.client.retry import patiently
from packhorse.model import api
from packhorse.model.errors import InvalidRequest, NotAllowed, NotFound, PackhorseError, WrongState
from packhorse.model.spec.specs import JobSpec
from packhorse.model.spec.states import JobState
from packhorse.slurm import requests, tool, units
from packhorse.slurm.options import Arguments, Failure, value_of

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.005, 0.5
_IMPATIENT_SIGNALS = 3


class Invocation:
    """One use of srun or salloc: its arguments, its head and its own messages."""

    def __init__(self, name: str, arguments: Arguments) -> None:
        self.name, self.arguments = name, arguments
        self._patience = value_of(arguments, "immediate", lambda text: units.parse_seconds(text or "1"))
        # The tasks do not need the head, so once it has been reached its absence, however long, is waited out.
        self.client = tool.connect(arguments, retry_seconds=float("inf"))

    def say(self, text: str) -> None:
        if "quiet" not in self.arguments.values:
            self._print(text)

    def check_patience(self, since: float, problem: str) -> None:
        """Give up a wait that began then, if `--immediate` allows no more of it."""
        if self._patience is not None and time.monotonic() - since >= self._patience:
            chosen = os.environ.get("SLURM_EXIT_IMMEDIATE", "")
            status = int(chosen) % 256 if chosen.isdecimal() and len(chosen) <= 3 else 0
            raise Failure(f"{problem}: Requested nodes are busy", status or 1)

    def complain(self, text: str) -> None:
        self._print(f"error: {text}")

    def _print(self, text: str) -> None:
        with suppress(OSError):  # A terminal that has hung up must not stop the cleaning up.
            print(f"{self.name}: {text}\n", end="", file=sys.stderr, flush=True)


class Signals:
    """Only notes the signals that ask for an end, so that one which lands in mid-request leaves nothing behind."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self.listener: Callable[[int], None] = self._wake
        self._news: SimpleQueue[int] = SimpleQueue()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup, or in a script's background.
                signal.signal(number, lambda number, _: self.listener(number))

    def note(self, number: int) -> None:
        self.received.append(number)
        if len(self.received) >= _IMPATIENT_SIGNALS:  # The head may be away. InactiveLimit will clean up.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def pauses(self) -> Iterator[None]:
        """Yields at once and then at growing intervals, until a signal has come."""
        pause = _FIRST_PAUSE_SECONDS
        while not self.received:
            yield
            with suppress(Empty):
                self._news.get(timeout=pause)
            pause = min(pause * 1.3, _LONGEST_PAUSE_SECONDS)

    def _wake(self, number: int) -> None:
        self.note(number)
        self._news.put(number)


class Allocation(Struct):
    job_id: int
    variables: dict[str, str]
    wait_status: int | None = None
    """What the job is to end with. Without one, it is canceled."""


def new_job(call: Invocation, spec: JobSpec, words: list[str], *, awaits_prologs: bool = False) -> api.NewJob:
    arguments = call.arguments
    requests.check_licenses(call.client, spec)
    task = requests.task_spec(
        arguments, spec, words, allocation_only=True, awaits_prologs=awaits_prologs, rerunnable=False
    )
    return api.NewJob(
        hold="hold" in arguments.values,
        spec=spec,
        tasks=[task],
        stated=requests.stated(arguments),
        run_as=requests.run_as(arguments),
    )


@contextmanager
def allocated(
    call: Invocation, spec: JobSpec, words: list[str], signals: Signals, *, awaits_prologs: bool = False
) -> Iterator[Allocation]:
    client = call.client
    job_id = _submit(call, new_job(call, spec, words, awaits_prologs=awaits_prologs))
    allocation = Allocation(job_id, {})
    try:
        with present(client, job_id):
            allocation.variables = _await_cores(call, job_id, signals)
            yield allocation
    finally:
        with suppress(WrongState, NotFound):  # It has ended already.
            if allocation.wait_status is None:
                client.stop_job(job_id, "cancel", api.JobStop(message=f"Its {call.name} gave it up."))
            else:
                client.release(job_id, allocation.wait_status)


def leave_behind(call: Invocation, spec: JobSpec, signals: Signals) -> int:
    """An allocation that outlives its client is a job whose task only waits. Returns its id once it has its cores."""
    request = new_job(call, spec, ["sleep", "infinity"])
    job_id = _submit(call, replace(request, tasks=[replace(request.tasks[0], allocation_only=False)]))
    try:
        _await_cores(call, job_id, signals)
    except PackhorseError:
        with suppress(WrongState, NotFound):
            call.client.stop_job(job_id, "cancel", api.JobStop(message=f"Its {call.name} gave it up."))
        raise
    return job_id


@contextmanager
def present(client: Client, job_id: int, step_number: int | None = None) -> Iterator[None]:
    """Keeps telling the head that the job's or the step's client is there."""
    gone = threading.Event()

    def stay() -> None:
        pause = 0.0
        while not gone.wait(pause):
            pause = 1
            with suppress(PackhorseError):
                pause = client.stay(job_id, step_number).seconds

    threading.Thread(target=stay, daemon=True).start()
    try:
        yield
    finally:
        gone.set()


def _submit(call: Invocation, request: api.NewJob) -> int:
    try:
        return tool.show_notes(call.name, call.client.create_job(request)).job_id
    except (InvalidRequest, NotAllowed, NotFound) as error:
        raise Failure(f"Unable to allocate resources: {error}") from None


def _await_cores(call: Invocation, job_id: int, signals: Signals) -> dict[str, str]:
    client, queued, since = call.client, False, time.monotonic()
    for _ in signals.pauses():
        if variables := patiently(lambda: client.stay(job_id), call.say).variables:
            if queued:
                call.say(f"job {job_id} has been allocated resources")
            return variables
        job = patiently(lambda: client.job(job_id), call.say)
        if job.state.ended:
            raise Failure(f"Job allocation {job_id} has been revoked. {job.error_message}".strip())
        if not job.allocation:
            call.check_patience(since, "Unable to allocate resources")
        if job.state is JobState.QUEUED and not job.allocation and not queued:
            if call.name == "salloc":
                call.say(f"Pending job allocation {job_id}")
            call.say(f"job {job_id} queued and waiting for resources")
            queued = True
    raise Failure(f"{call.name}: Job allocation {job_id} has been revoked.", 128 + signals.received[0], bare=True)

"""The process that runs filter programs for a head, one job at a time.

It is a subreaper, so whatever a filter starts stays its descendant, and it outlives a head that is killed for just long
enough to end those. It runs as the filters' account, so a file that a filter leaves is read with no more rights.
"""

import os
import select
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from msgspec import msgpack

from packhorse.model import text
from packhorse.model.protocol.filters import LENGTH_BYTES, FilterOutcome, FilterRun, frame
from packhorse.model.protocol.hooks import LAST_OUTPUT
from packhorse.model.spec.values import MAX_REQUEST_BYTES
from packhorse.node import endings
from packhorse.node.environment import Account
from packhorse.node.posix.hooks import scripts
from packhorse.node.posix.process import account, processes
from packhorse.node.refusals import LaunchError

_CLEARING_SECONDS = 5


def main() -> None:
    user = sys.argv[1]
    processes.become_subreaper()
    signal.signal(signal.SIGTERM, _leave)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a filter would inherit that.
        signal.signal(number, lambda *_: None)
    try:
        own = account.become(user)
    except LaunchError:
        _receive()
        _send(FilterOutcome(None, f"The head cannot run filters as {user}, its SlurmctldUser."))
    else:
        threading.Thread(target=_leave_with_head, daemon=True).start()
        while run := _receive():
            _send(_run_programs(run, own))
    os._exit(0)  # The head's going also brings a SIGTERM, which would leave a traceback if it met Python's shutdown.


def _leave(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit()


def _leave_with_head() -> None:
    hang_up = select.poll()
    hang_up.register(sys.stdin, select.POLLRDHUP)
    hang_up.poll()
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _receive() -> FilterRun | None:
    length = int.from_bytes(sys.stdin.buffer.read(LENGTH_BYTES))
    data = sys.stdin.buffer.read(length)
    return msgpack.decode(data, type=FilterRun) if 0 < length == len(data) else None


def _send(outcome: FilterOutcome) -> None:
    with suppress(ConnectionError), open(sys.stdout.fileno(), "wb", closefd=False) as head:
        head.write(frame(outcome))


def _run_programs(run: FilterRun, own: Account) -> FilterOutcome:
    """Each program has a fresh folder. So an edit counts only if its filter owned up to it, and one may tidy up."""
    outcome = FilterOutcome(0)
    for program in run.programs:
        with tempfile.TemporaryDirectory(prefix="packhorse-filter-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, "job.xml")
            path.write_bytes(given := outcome.document or run.document)
            ending = _run(program, path, run, own)
            if ending.exit_code == 1 and run.may_edit and ending.exited:
                limit = 2 * len(run.document) + MAX_REQUEST_BYTES
                if not path.is_file() or not 0 < path.stat().st_size <= limit:
                    return FilterOutcome(None, f"{program} exited with code 1, but left no job file of a usable size.")
                edited = path.read_bytes()
                if edited == given and ending.stderr.strip():  # Many languages exit with 1 on an uncaught error.
                    return FilterOutcome(None, f"{program} failed with code 1, and edited nothing.{_said(ending)}")
                outcome = FilterOutcome(1, document=edited)
            elif ending.failure:
                return _objection(program, ending, run.seconds)
    return outcome


def _run(program: str, path: Path, run: FilterRun, own: Account) -> endings.Ending:
    folder = path.parent
    variables = run.variables | {"HOME": own.home, "USER": own.name, "LOGNAME": own.name, "TMPDIR": str(folder)}
    if run.token:
        (folder / "token").write_text(run.token)
        variables["PACKHORSE_TOKEN_FILE"] = str(folder / "token")
    os.chdir(folder)
    encoded = {text.to_bytes(name): text.to_bytes(value) for name, value in variables.items()}
    try:
        return scripts.run([text.unescape(program), str(path), *run.arguments], encoded, time.monotonic() + run.seconds)
    finally:
        _end_descendants()  # Or one could still write to the file.


def _objection(program: str, ending: endings.Ending, seconds: float) -> FilterOutcome:
    said = _said(ending)
    if ending.exited:
        return FilterOutcome(ending.exit_code, f"{program} exited with code {ending.exit_code}.{said}")
    cause = f"it took more than {seconds:g} s" if ending.timed_out else ending.failure
    return FilterOutcome(None, f"{program} gave no answer: {cause}.{said}")


def _said(ending: endings.Ending) -> str:
    return LAST_OUTPUT + ending.last_output if ending.last_output else ""


def _end_descendants() -> None:
    deadline = time.monotonic() + _CLEARING_SECONDS  # A process may be stuck in the kernel, or another user's.
    with suppress(ChildProcessError):  # None is left.
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                processes.send(processes.descendants(os.getpid()), signal.SIGKILL)
                time.sleep(0.002)

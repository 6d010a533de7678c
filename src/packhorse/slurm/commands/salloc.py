"""`salloc`: holds cores while a command, or the user's shell, runs on this machine."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from packhorse.client import wrappers
from packhorse.client.retry import patiently
from packhorse.model import commands
from packhorse.model.errors import PackhorseError
from packhorse.model.protocol.x11 import DISPLAY_VARIABLES
from packhorse.model.spec.signals import parse_signal
from packhorse.slurm import allocations, forwarding, inheritance, requests, tool
from packhorse.slurm.allocations import Invocation, Signals
from packhorse.slurm.options import Failure, value_of
from packhorse.slurm.tables.salloc import COMMAND

# Open MPI would bind the ranks of every job to a node's first cores. Unbound, they keep to this job's.
_UNBOUND = {"OMPI_MCA_hwloc_base_binding_policy": "none", "PRTE_MCA_hwloc_default_binding_policy": "none"}
_HANG_UP_SECONDS = 5
_Process = subprocess.Popen[bytes]


def main(words: list[str]) -> int:
    arguments = COMMAND.read(words)
    inheritance.apply_umask(arguments)
    farewell = value_of(arguments, "kill-command", _parse_farewell)
    command = arguments.operands or [os.environ.get("SHELL") or "/bin/sh"]
    call = Invocation("salloc", arguments)
    spec, signals = requests.job_spec(COMMAND, arguments, call.client, default_name="interactive"), Signals()
    if "no-shell" in arguments.values:
        call.say(f"Granted job allocation {allocations.leave_behind(call, spec, signals)}")
        tool.show_ignored("salloc", arguments)
        return 0
    display = forwarding.display() if spec.x11 else None
    with allocations.allocated(call, spec, command, signals) as allocation, _tools() as tools:
        call.say(f"Granted job allocation {allocation.job_id}")
        tool.show_ignored("salloc", arguments)
        if arguments.last_of("bell", "no-bell") == "bell" and os.isatty(2):
            os.write(2, b"\a")
        if display:
            from packhorse.client.x11.relay import Relay

            threading.Thread(target=Relay(call.client, display).follow, args=[allocation.job_id], daemon=True).start()
        variables = {name: value for name, value in spec.env.items() if value is not None}
        variables = _UNBOUND | variables | allocation.variables
        variables["PATH"] = wrappers.path_with(tools, os.environ.get("PATH", os.defpath))
        variables |= {name: os.environ[name] for name in os.environ.keys() & {"PACKHORSE_TOKEN", *DISPLAY_VARIABLES}}
        if scheduler := arguments.values.get("scheduler"):
            variables["CCP_SCHEDULER"] = scheduler
        finished = threading.Event()
        watch = partial(_watch, call, allocation.job_id, finished, farewell)
        code = _run(command, variables, requests.workdir(arguments), signals, watch)
        finished.set()
        allocation.wait_status = -code if code < 0 else code * 256
        call.say(f"Relinquishing job allocation {allocation.job_id}")
    return 128 - code if code < 0 else code


def _run(
    command: list[str], variables: dict[str, str], folder: str, signals: Signals, watch: Callable[[_Process], None]
) -> int:
    """The command's exit code, or minus its signal."""
    if signals.received:
        return -signals.received[0]
    try:
        process = subprocess.Popen(command, env=variables | {"PWD": folder}, cwd=folder, close_fds=False)
    except OSError as error:
        raise Failure(f'Unable to exec command "{command[0]}": {error.filename}: {error.strerror}') from None
    threading.Thread(target=watch, args=[process], daemon=True).start()

    def pass_on(number: int) -> None:
        if number != signal.SIGINT:  # The terminal sends that to the command too, which may mean to go on.
            process.send_signal(number)
            raise _Dismissed(number)

    earlier = signals.listener
    signal.signal(signal.SIGQUIT, signal.SIG_IGN)
    try:
        signals.listener = pass_on
        for number in signals.received:
            pass_on(number)
        return process.wait()
    except _Dismissed as dismissal:
        signals.listener = earlier
        if os.isatty(0):  # An interactive shell ignores SIGTERM.
            process.send_signal(signal.SIGHUP)
        with suppress(subprocess.TimeoutExpired):
            return process.wait(_HANG_UP_SECONDS)
        return -int(dismissal.args[0])
    finally:
        signals.listener = earlier


class _Dismissed(Exception):
    """A signal has told salloc itself to end."""


def _parse_farewell(text: str) -> int:
    return parse_signal(text or ("HUP" if os.isatty(0) else "TERM"))


def _watch(call: Invocation, job_id: int, finished: threading.Event, farewell: int | None, process: _Process) -> None:
    with suppress(PackhorseError):
        job = patiently(lambda: call.client.wait(job_id), call.say)
        if not finished.is_set():
            call.say(f"Job allocation {job_id} has been revoked. {job.error_message}".strip())
            if farewell:
                process.send_signal(farewell)


@contextmanager
def _tools() -> Iterator[str]:
    """A folder with Slurm's commands, so that `srun` is ours even where no shims are installed."""
    with tempfile.TemporaryDirectory(prefix="packhorse-salloc-") as folder:
        for name in commands.SLURM_TOOLS:
            with open(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT, 0o700), "wb") as file:
                file.write(wrappers.script(name))
        yield folder

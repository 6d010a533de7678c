"""Finds and runs the commands of a real Slurm."""

import asyncio
import os
import pwd
import signal
import subprocess
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import wraps
from typing import ParamSpec, TypeVar

from packhorse.model import text
from packhorse.model.errors import InvalidRequest
from packhorse.system.threads import on_daemon_thread

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

COMMAND_SECONDS = 60


class CommandFailed(InvalidRequest):
    """A command ran to its end, and its exit status was not 0."""


def real_program(name: str, path: str) -> str | None:
    """Like `shutil.which`, but it passes over the scripts by which Packhorse stands in for Slurm."""
    for candidate in (os.path.join(folder, name) for folder in path.split(":") if os.path.isabs(folder)):
        with suppress(OSError):
            if os.path.isfile(candidate) and os.access(candidate, os.X_OK) and not _is_ours(candidate):
                return candidate
    return None


def in_own_thread(function: Callable[Arguments, Result]) -> Callable[Arguments, Coroutine[None, None, Result]]:
    """A command, a directory service or a shared disk may hang, and must hold neither the loop nor a shared thread."""

    @wraps(function)
    async def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            outcome = on_daemon_thread(lambda: function(*arguments, **keywords))
        except RuntimeError:  # A login node limits them.
            raise InvalidRequest("The head cannot start a thread, as its account has too many processes.") from None
        return await asyncio.wrap_future(outcome)

    return call


def run_as(account: pwd.struct_passwd, env: dict[str, str], words: Sequence[str], stdin: bytes) -> str:
    """What the command prints. If it fails, the error has what it said."""
    if os.getuid() not in (0, account.pw_uid):
        raise InvalidRequest(f"The head is not root, so it cannot submit as {account.pw_name}.")
    name, other = os.path.basename(words[0]), account.pw_uid != os.getuid()
    try:
        process = subprocess.Popen(
            list(map(text.unescape, words)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd="/",
            env=env,
            start_new_session=True,
            user=account.pw_uid if other else None,
            group=account.pw_gid if other else None,
            extra_groups=os.getgrouplist(account.pw_name, account.pw_gid) if other else None,
        )
    except OSError as error:
        raise InvalidRequest(f"Cannot run {words[0]}: {error.strerror}.") from None
    with process:
        try:
            output, complaint = (
                each.decode(errors="replace").replace("\0", "") for each in process.communicate(stdin, COMMAND_SECONDS)
            )
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            raise InvalidRequest(f"{name} did not answer within {COMMAND_SECONDS} s.") from None
    if process.returncode:
        raise CommandFailed(" ".join(complaint.split())[-600:] or f"{name} ended with status {process.returncode}.")
    return output


def _is_ours(path: str) -> bool:
    with suppress(PermissionError), open(path, "rb") as file:
        start = file.read(2**16)
        return start.startswith(b"#!") and (b" -m packhorse " in start or b"from packhorse.cli import" in start)
    return False

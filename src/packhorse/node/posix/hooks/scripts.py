"""Finds, checks and runs a site's hook scripts. All of it may block, so it is for a thread or a runner's child."""

import os
import select
import signal
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from packhorse.model import text
from packhorse.model.errors import InvalidRequest
from packhorse.model.protocol.hooks import TIMED_OUT, Flaw
from packhorse.model.protocol.messages import CheckHooks
from packhorse.node.endings import KEPT_BYTES, Ending
from packhorse.node.posix.process import account
from packhorse.system import plugins, script_patterns, syscalls


def matches(patterns: Iterable[str]) -> Iterator[str]:
    return script_patterns.matches(map(text.unescape, patterns))


def run(arguments: Sequence[str], variables: Mapping[bytes, bytes], deadline: float) -> Ending:
    """`deadline` is on the monotonic clock. Whatever the script leaves running is the runner's to end."""
    (out_reader, out_writer), (error_reader, error_writer) = os.pipe(), os.pipe()
    actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
    actions += [(os.POSIX_SPAWN_DUP2, out_writer, 1), (os.POSIX_SPAWN_DUP2, error_writer, 2)]
    try:
        pid = os.posix_spawn(arguments[0], list(arguments), variables, file_actions=actions, setpgroup=0)
        return _watch(pid, out_reader, error_reader, deadline)
    except OSError as error:
        return Ending(127, f"it {problem(arguments[0]) or f'cannot be run: {error.strerror}'}")
    finally:
        for descriptor in (out_reader, out_writer, error_reader, error_writer):
            os.close(descriptor)


def _watch(pid: int, out_reader: int, error_reader: int, deadline: float) -> Ending:
    ending, exited, poll = Ending(0), syscalls.pidfd_open(pid), select.poll()
    for descriptor in (exited, out_reader, error_reader):
        poll.register(descriptor, select.POLLIN)
    ready: set[int] = set()
    while exited not in ready:  # Not until the pipes close, since a child of the script may hold them open.
        if not ending.failure and time.monotonic() >= deadline:
            ending.failure, ending.timed_out = TIMED_OUT, True
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        ready = {each for each, _ in poll.poll(min(max(deadline - time.monotonic(), 0.01), 60) * 1000)}
        if exited in ready:
            ready |= {each for each, _ in poll.poll(0)}
        if out_reader in ready:
            ending.hear_stdout(os.read(out_reader, KEPT_BYTES))
        if error_reader in ready:
            ending.hear_stderr(os.read(error_reader, KEPT_BYTES))
    os.close(exited)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    ending.exit_code = code if code >= 0 else 128 - code
    ending.exited = code >= 0 and not ending.timed_out
    if code and not ending.failure:
        ending.failure = f"exit code {code}" if code > 0 else f"killed by signal {-code}"
    return ending


def flaws(subject: CheckHooks) -> list[Flaw]:
    problems = []
    for name in subject.plugins:
        try:
            plugins.load(name)
        except InvalidRequest as error:
            problems.append(ascii(str(error))[1:-1] if not str(error).isprintable() else str(error))
    for user in subject.users:
        if (found := account.identity(user)) is None:
            problems.append(f"there is no account {user}")
        elif os.getuid() not in (0, found.uid):
            problems.append(f"only root can run hooks as {user}")
    return [*script_patterns.flaws(subject.scripts, problem), *map(Flaw, problems)]


def problem(path: str) -> str:
    if not os.path.isfile(path):
        return "is not a file" if os.path.exists(path) else "does not exist"
    if not os.access(path, os.X_OK):
        return "is not executable"
    with suppress(OSError), open(path, "rb") as file:
        line = file.readline(256).removesuffix(b"\n")
        interpreter = b"".join(line[2:].split()[:1])
        if not line.startswith((b"#!", b"\x7fELF")):
            return "does not begin with #!"
        if line.startswith(b"#!") and line.endswith(b"\r"):
            return "has Windows line endings"
        if line.startswith(b"#!") and not os.access(interpreter, os.X_OK):
            return f"needs {interpreter.decode(errors='replace').replace(chr(0), '')}, which is missing"
    return ""

"""Turns one sub-task of a lease into a process. This runs in the runner, so every path is opened as the job's user."""

import errno
import os
import signal
from collections.abc import Mapping

from msgspec import Struct

from packhorse.model import placeholders, text
from packhorse.model.checks import notify_signal
from packhorse.model.messages import StepCommand
from packhorse.model.states import Syntax
from packhorse.node import environment, mpi
from packhorse.node.posix import account, limits, shell
from packhorse.node.posix.paths import LaunchError, local_path, with_local_program
from packhorse.node.posix.spool import Assignment

_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_STREAMS = ((os.O_RDONLY, "input file"), (_WRITING, "output file"), (_WRITING, "error file"))
_OWN_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2} | {
    f"{folder}/fd/{n}": n for folder in ("/dev", "/proc/self") for n in (1, 2)
}
"""These must mean the task's streams. Opened here, they would be the runner's, which are the node's log."""


class Process(Struct):
    pid: int
    files: list[str]
    """The files that its streams write."""


class Launcher:
    """Made once for a lease, so that what its runs share is worked out once."""

    def __init__(self, assignment: Assignment, user: environment.Account, pipes: list[int]) -> None:
        """`pipes` are the write ends for captured output: one, or one for each stream."""
        self._order = order = assignment.order
        self._account = user
        os.umask(order.umask)
        system = account.system_variables()
        below = {**system, **assignment.host.system, "HOME": user.home, "USER": user.name}
        personal = account.user_variables(user.home, below)
        try:
            self._variables = environment.lease_environment(order, assignment.host, user, system, personal)
        except ValueError as error:
            raise LaunchError(str(error)) from None
        self._encoded = _encode(self._variables)
        self._inputs = dict(zip(order.numbers, order.inputs, strict=False))
        self._may_skip_shell = not shell.is_steered(self._variables)
        self._programs: dict[bytes, bytes] = {}
        self._pipes = pipes
        self.cancel_signal = notify_signal(self._variables.get("CCP_TASK_NOTIFY", "")) or signal.SIGTERM

    def launch(self, number: int) -> Process:
        spec, value = self._order.task, self._inputs.get(number)
        variables = environment.run_variables(self._order, number, value)
        workdir = self._enter(self._path(spec.workdir, variables))
        paths = [spec.stdin, spec.stdout, spec.stderr]
        if any(paths):
            paths = [self._path(placeholders.fill(spec, path, number, value), variables) for path in paths]
        variables |= environment.path_variables(workdir, *paths)
        if self._order.step:
            return Process(self._spawn_step(self._order.step, self._encoded | _encode(variables)), [])
        command = self._command(placeholders.fill_command(spec, number, value), variables)
        if mpi.NETMASK_VARIABLE in self._variables:
            command = mpi.without_netmask(command)[0]

        # The runner's own standard input is /dev/null, so a task without an input file just inherits it.
        streams = {1: self._pipes[0], 2: self._pipes[-1]}
        opened: dict[int, int] = {}
        try:
            for target, path in enumerate(paths):
                if path and path not in _OWN_STREAMS:
                    opened[target] = _open(path, *_STREAMS[target], workdir)
            streams |= opened
            for target, path in enumerate(paths):
                if target and path in _OWN_STREAMS:
                    streams[target] = streams[_OWN_STREAMS[path]]
            if 1 in opened and 2 in opened and os.path.sameopenfile(opened[1], opened[2]):
                streams[2] = opened[1]
            return Process(self._spawn(command, self._encoded | _encode(variables), streams), paths[1:])
        finally:
            for descriptor in opened.values():
                os.close(descriptor)

    def _path(self, path: str, variables: Mapping[str, str]) -> str:
        if not path or self._order.task.syntax is Syntax.NATIVE:
            return path
        path = local_path(self._expand(path, variables), self._order.path_map)
        return self._account.home + path[1:] if path == "~" or path.startswith("~/") else path

    def _command(self, command: str | list[str], variables: Mapping[str, str]) -> str | list[str]:
        if self._order.task.syntax is Syntax.NATIVE:
            return command
        if isinstance(command, list):
            return [self._expand(word, variables) for word in command]
        return with_local_program(self._expand(command, variables), self._order.path_map)

    def _expand(self, template: str, variables: Mapping[str, str]) -> str:
        return (
            placeholders.expand_variables(template, {**self._variables, **variables}) if "%" in template else template
        )

    def _enter(self, workdir: str) -> str:
        workdir = os.path.join(self._account.home, workdir) if workdir else self._account.home
        try:
            os.chdir(text.to_bytes(workdir))
        except OSError as error:
            raise LaunchError(f"cannot enter the working directory {workdir}: {error.strerror}.") from None
        # PWD keeps the links that the user named, unless `..` would make it untrue.
        return text.from_bytes(os.getcwdb()) if ".." in workdir else os.path.normpath(workdir)

    def _spawn(self, command: str | list[str], variables: dict[bytes, bytes], streams: dict[int, int]) -> int:
        actions = [(os.POSIX_SPAWN_DUP2, descriptor, target) for target, descriptor in streams.items()]
        words = command if isinstance(command, list) else self._may_skip_shell and shell.plain_words(command)
        through_shell = [shell.SHELL, "-c", command] if isinstance(command, str) else []
        arguments = [text.to_bytes(word) for word in words or through_shell]
        try:
            program = self._find(arguments[0], variables)
            as_if_by_shell = {b"_": program, b"SHLVL": b"0"} if words and through_shell else {}
            try:
                return os.posix_spawn(program, arguments, variables | as_if_by_shell, file_actions=actions, setsid=True)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                # It is a script without #!, which only a shell can run.
                arguments = [*map(text.to_bytes, through_shell)] or [shell.SHELL.encode(), program, *arguments[1:]]
                return os.posix_spawn(arguments[0], arguments, variables, file_actions=actions, setsid=True)
        except OSError as error:
            raise self._explain(arguments[0], error) from None

    def _spawn_step(self, step: StepCommand, variables: dict[bytes, bytes]) -> int:
        """It forks, so that the step's limits never bind the runner."""
        try:
            if pid := os.fork():
                return pid
        except OSError as error:
            raise self._explain(shell.SHELL.encode(), error) from None
        try:
            os.setsid()
            os.dup2(self._pipes[0], 1)
            os.dup2(self._pipes[-1], 2)
            arguments = [shell.SHELL.encode(), b"-c", text.to_bytes(step.line)]
            limits.apply(step.limits)
            os.execve(arguments[0], arguments, variables)
        except (OSError, ValueError, MemoryError) as error:
            os.write(2, f"cannot run {shell.SHELL}: {error}\n".encode())
        finally:
            os._exit(126)

    def _find(self, name: bytes, variables: Mapping[bytes, bytes]) -> bytes:
        if b"/" in name:
            return name
        if name not in self._programs:
            folders = variables.get(b"PATH", os.defpath.encode()).split(b":")
            files = [path for folder in folders if os.path.isfile(path := os.path.join(folder or b".", name))]
            if not files:
                raise FileNotFoundError(errno.ENOENT, "No such file or directory on the task's PATH")
            self._programs[name] = next((path for path in files if os.access(path, os.X_OK)), files[0])
        return self._programs[name]

    def _explain(self, program: bytes, error: OSError) -> LaunchError:
        missing = error.errno == errno.ENOENT
        advice = ""
        if missing and os.path.exists(program):
            advice = " Check its #! line and its line endings." if b"/" in program else " Put ./ before its name."
        elif missing and not program.startswith(b"/") and not self._order.task.workdir:
            advice = " The task ran in the home folder; /workdir chooses another."
        path = os.path.normpath(os.path.join(os.getcwdb(), program)) if b"/" in program else program
        return LaunchError(f"cannot run {text.from_bytes(path)}: {error.strerror}.{advice}", 127 if missing else 126)


def _encode(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    if "".join(variables.values()).isascii() and "".join(variables).isascii():
        return dict(zip(map(str.encode, variables), map(str.encode, variables.values()), strict=True))
    return {text.to_bytes(name): text.to_bytes(value) for name, value in variables.items()}


def _open(path: str, flags: int, role: str, workdir: str) -> int:
    try:
        # Opening a FIFO would otherwise wait for its other end, where no cancel or time limit could reach.
        descriptor = os.open(text.to_bytes(path), flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    except OSError as error:
        raise LaunchError(f"cannot open the {role} {os.path.join(workdir, path)}: {error.strerror}.") from None
    os.set_blocking(descriptor, True)
    return descriptor

"""Turns one sub-task of a lease into a process. This runs in the runner, so every path is opened as the job's user."""

import errno
import os
import signal
from collections.abc import Callable, Mapping
from functools import partial

from msgspec import Struct

from packhorse.model import placeholders, text
from packhorse.model.checks import notify_signal
from packhorse.model.desktops import SESSION_VARIABLES
from packhorse.model.messages import Start
from packhorse.model.states import Syntax
from packhorse.model.systems import WINDOWS_ROOT
from packhorse.model.values import INT32_MAX
from packhorse.node import environment, hydra, mpi
from packhorse.node.posix import account, attachment, desktops, display_ports, limits, shell
from packhorse.node.posix.attachment import Attachment
from packhorse.node.posix.child import Child, Journal
from packhorse.node.posix.paths import local_path, with_local_program
from packhorse.node.posix.piped_input import PipedInput
from packhorse.node.posix.spawn import spawn
from packhorse.node.posix.stream_files import Appender, StreamFiles
from packhorse.node.posix.task_hooks import Surroundings
from packhorse.node.refusals import LaunchError

Execute = Callable[[bytes, list[bytes], dict[bytes, bytes]], int]


class Process(Struct):
    pid: int
    files: list[str] = []
    """The files that its streams write."""
    children: list[Child] = []
    """The runner's own, which have something to tell at the end."""
    epilogs: Callable[[int | None], Child] | None = None
    """Starts what follows the task, given its exit code."""
    epilog_seconds: float = 0
    descriptors: list[int] = []
    """To be closed at the end."""
    appenders: list[Appender] = []


class Launcher:
    """Made once for a lease, so that what its runs share is worked out once."""

    def __init__(
        self,
        order: Start,
        host: environment.Host,
        user: environment.Account,
        plugins: Mapping[str, object],
        pipes: list[int],
        attached: Attachment | PipedInput | None,
        tight_limits: Mapping[str, int],
    ) -> None:
        """`pipes` are the write ends for captured output: one, or one for each stream.

        `tight_limits` are the soft limits that the runner could not take on for its tasks.
        """
        self._tight_limits = tight_limits
        self._order, self._host, self._account, self._plugins = order, host, user, plugins
        self._display_port = host.display and display_ports.Hold(host.display.port)
        os.umask(order.umask)
        system, personal = {}, {}
        if not environment.is_whole(order):
            system = account.system_variables()
            personal = account.user_variables(
                user.home, {**system, **host.system, "HOME": user.home, "USER": user.name}
            )
        try:
            self._variables = environment.lease_environment(order, host, user, system, personal)
        except ValueError as error:
            raise LaunchError(str(error)) from None
        self._for_hooks: dict[str, str] = {}
        if order.slurm:
            self._for_hooks = environment.slurm_variables(order, host, account.current_identity(), self._variables)
        if order.task.syntax is Syntax.SLURM:
            self._variables |= self._for_hooks
            self._for_hooks = {}
        self._wishes = environment.session_wishes(order)
        self._encoded = encode(self._variables)
        self._inputs = dict(zip(order.numbers, order.inputs, strict=False))
        self._may_skip_shell = not shell.is_steered(self._variables)
        self._programs: dict[bytes, bytes] = {}
        self._pipes, self._attached = pipes, attached
        self.cancel_signal = notify_signal(self._variables.get("CCP_TASK_NOTIFY", "")) or signal.SIGTERM

    def launch(self, number: int) -> Process:
        order, spec, value = self._order, self._order.task, self._inputs.get(number)
        variables = environment.run_variables(order, number, value)
        if spec.allocation_only:
            return self._hold_cores(variables)
        workdir = self._enter(self._path(spec.workdir, variables))
        paths = [spec.stdin, spec.stdout, spec.stderr]
        if any(paths) and spec.syntax is Syntax.SLURM:
            paths = [placeholders.fill_slurm_path(path, self._variables) for path in paths]
        elif any(paths):
            paths = [self._path(placeholders.fill(spec, path, number, value), variables) for path in paths]
        variables |= environment.path_variables(workdir, *paths)
        if order.step and order.step.line:
            paths = []

        files = StreamFiles()
        try:
            streams = self._open_streams(files, number, paths, workdir)
            if isinstance(self._attached, Attachment) and mpi.needs_refusal(order):
                variables |= mpi.REFUSALS | {mpi.PMI_VARIABLE: str(self._attached.pose_as_mpi_launcher())}
            if order.slurm or order.step or self._wishes or self._tight_limits:
                process = self._fork(number, self._variables | variables, streams)
                process.descriptors, files.descriptors = files.descriptors, []  # Its epilogs need them too.
            else:
                command = self._command(number, variables)
                process = Process(self._run(command, self._encoded | encode(variables), partial(spawn, streams)))
            process.files, process.appenders, files.appenders = paths[1:], files.appenders, []
            return process
        finally:
            files.close()

    def _open_streams(self, files: StreamFiles, number: int, paths: list[str], workdir: str) -> dict[int, int]:
        """The descriptors that become the task's."""
        # The runner's own standard input is /dev/null, so a task without an input just inherits it.
        streams, attached = {1: self._pipes[0], 2: self._pipes[-1]}, self._attached
        if isinstance(attached, PipedInput):
            streams[0], attached = attached.open(), None
        elif attached and self._order.step:
            streams = attached.open(self._variables, terminal=self._order.step.terminal)
        if self._order.task.input_data and not self._order.step:
            streams[0] = files.in_memory(self._order.task.input_data)
        return files.open(streams, self._order, number, paths, workdir, attached) if any(paths) else streams

    def _hold_cores(self, variables: Mapping[str, str]) -> Process:
        """No hook has run, so nothing of the user's may: not even through the environment."""
        marked = {b"PATH": os.defpath.encode(), **encode(variables)}
        return Process(self._run(["sleep", str(INT32_MAX)], marked, partial(spawn, {})))

    def _fork(self, number: int, variables: dict[str, str], streams: dict[int, int]) -> Process:
        """The slower way, by which hooks can change the task's process, and its limits and waits spare the runner."""
        around, step = Surroundings(self._order, self._plugins, variables, self._for_hooks), self._order.step

        def become_task(journal: Journal) -> int:
            if self._order.task.syntax is Syntax.SLURM:
                variables["SLURM_TASK_PID"] = str(os.getpid())
            if self._wishes:
                self._join_session(variables)
            self._variables = around.before(journal, self.cancel_signal)
            self._may_skip_shell = not shell.is_steered(self._variables) and not (step and step.line)
            command = hydra.unpack(step.line)[1] if step and step.line else self._command(number, {})
            encoded = encode(self._variables)
            if step and step.terminal:
                attachment.take_terminal()
            limits.apply(self._tight_limits)
            return self._run(command, encoded, os.execve)

        child = Child(become_task, streams)
        process = Process(child.pid, [], [child], epilog_seconds=around.limit)
        if around.has_epilogs:
            process.epilogs = lambda exit_code: Child(partial(around.after, child.pid, exit_code), streams)
        return process

    def _join_session(self, variables: dict[str, str]) -> None:
        if found := desktops.attach(self._wishes, self._account, self._host.awaited_console):
            for name in SESSION_VARIABLES:
                variables.pop(name, None)
            variables |= found | environment.gpu_variables(self._order, self._host, in_session=True)

    def _path(self, path: str, variables: Mapping[str, str]) -> str:
        if not path or self._order.task.syntax is not Syntax.HPC_PACK:
            return path
        path = local_path(self._expand(path, variables), self._order.path_map)
        return self._account.home + path[1:] if path == "~" or path.startswith("~/") else path

    def _command(self, number: int, variables: Mapping[str, str]) -> str | list[str]:
        spec = self._order.task
        command = placeholders.fill_command(spec, number, self._inputs.get(number))
        if spec.syntax is Syntax.HPC_PACK and isinstance(command, list):
            command = [self._expand(word, variables) for word in command]
        elif spec.syntax is Syntax.HPC_PACK and isinstance(command, str):
            command = with_local_program(self._expand(command, variables), self._order.path_map)
        if self._host.script:
            return [self._host.script, *command[1:]]
        return mpi.without_netmask(command)[0] if mpi.NETMASK_VARIABLE in self._variables else command

    def _expand(self, template: str, variables: Mapping[str, str]) -> str:
        return (
            placeholders.expand_variables(template, {**self._variables, **variables}) if "%" in template else template
        )

    def _enter(self, workdir: str) -> str:
        if WINDOWS_ROOT.match(workdir):
            workdir = local_path(workdir, self._order.path_map)
        workdir = os.path.join(self._account.home, workdir) if workdir else self._account.home
        try:
            os.chdir(text.to_bytes(workdir))
        except OSError as error:
            raise LaunchError(f"cannot enter the working directory {workdir}: {error.strerror}.") from None
        # PWD keeps the links that the user named, unless `..` would make it untrue.
        return text.from_bytes(os.getcwdb()) if ".." in workdir else os.path.normpath(workdir)

    def _run(self, command: str | list[str], variables: dict[bytes, bytes], execute: Execute) -> int:
        words = command if isinstance(command, list) else self._may_skip_shell and shell.plain_words(command)
        through_shell = [shell.SHELL, "-c", command] if isinstance(command, str) else []
        arguments = [text.to_bytes(word) for word in words or through_shell]
        try:
            program = self._find(arguments[0], variables)
            as_if_by_shell = {b"_": program, b"SHLVL": b"0"} if words and through_shell else {}
            try:
                return execute(program, arguments, variables | as_if_by_shell)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                # It is a script without #!, which only a shell can run.
                arguments = [*map(text.to_bytes, through_shell)] or [shell.SHELL.encode(), program, *arguments[1:]]
                return execute(arguments[0], arguments, variables)
        except OSError as error:
            raise self._explain(arguments[0], error) from None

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
        elif error.errno == errno.EACCES and os.path.isfile(program) and not os.stat(program).st_mode & 0o111:
            advice = " Make it executable with chmod +x."
        path = os.path.normpath(os.path.join(os.getcwdb(), program)) if b"/" in program else program
        message = f"cannot run {text.from_bytes(path)}: {error.strerror}.{advice}"
        if self._order.step and self._order.step.launch is not None:  # Slurm gives the error's number, not the shell's.
            return LaunchError(message, error.errno)
        return LaunchError(message, 127 if missing else 126)


def encode(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    if "".join(variables.values()).isascii() and "".join(variables).isascii():
        return dict(zip(map(str.encode, variables), map(str.encode, variables.values()), strict=True))
    return {text.to_bytes(name): text.to_bytes(value) for name, value in variables.items()}

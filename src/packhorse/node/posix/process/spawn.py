"""Starts a program in a process session of its own, without copying the runner."""

import os
import signal
from collections.abc import Mapping
from importlib import import_module

_SIGNALS = tuple(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}))
"""Told to reset them all, glibc need not first ask about each, which takes 60 system calls."""


def by_posix_spawn(streams: Mapping[int, int], program: bytes, words: list[bytes], env: Mapping[bytes, bytes]) -> int:
    """`streams` are by the descriptors that they become. Returns the pid, which the caller must reap."""
    actions = [(os.POSIX_SPAWN_DUP2, descriptor, target) for target, descriptor in streams.items()]
    return os.posix_spawn(program, words, env, file_actions=actions, setsid=True, setsigdef=_SIGNALS)


def by_subprocess(streams: Mapping[int, int], program: bytes, words: list[bytes], env: Mapping[bytes, bytes]) -> int:
    from subprocess import Popen

    stdin, stdout, stderr = map(streams.get, range(3))
    process = Popen(words, 0, program, stdin, stdout, stderr, close_fds=False, env=env, start_new_session=True)
    process.returncode = 0  # Or `subprocess` would reap it.
    return process.pid


def _choose_posix_spawn() -> bool:
    """Whether it can make a process session. In a Python that was built for old systems, as conda's is, it cannot."""
    try:
        by_posix_spawn({}, b"/", [b"/"], {})
    except NotImplementedError:
        import_module("subprocess")  # Now, since a job's user may be unable to read it.
        return False
    except OSError:
        pass
    return True


spawn = by_posix_spawn if _choose_posix_spawn() else by_subprocess

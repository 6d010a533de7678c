"""Two things that can be done only inside a task's Windows session. This runs as a script, with no package at hand.

`notify EVENT PID...` sends a console event to those processes. `relay FILE` runs a command with the streams that the
node manager has given to this process, since handles are not inherited across sessions.
"""

import _winapi
import ctypes
import sys
import time
from ctypes import wintypes

_DELIVERY_SECONDS = 0.1
_kernel = ctypes.WinDLL("kernel32")
_ignore = ctypes.WINFUNCTYPE(wintypes.BOOL, wintypes.DWORD)(lambda event: True)


def notify(event: int, pids: list[int]) -> None:
    """An event reaches all processes of one console, and a task may have started programs in others."""
    told: set[int] = set()
    for pid in pids:
        _kernel.FreeConsole()
        if pid not in told and _kernel.AttachConsole(pid):
            _kernel.SetConsoleCtrlHandler(_ignore, True)  # Attaching resets the handlers.
            sharers = (wintypes.DWORD * (len(pids) + 64))()
            told.update(sharers[: _kernel.GetConsoleProcessList(sharers, len(sharers))] or pids)
            _kernel.GenerateConsoleCtrlEvent(event, 0)
            time.sleep(_DELIVERY_SECONDS)


def relay(path: str) -> int:
    import subprocess

    with open(path, encoding="utf-8", newline="") as file:
        handles, line = file.readline(), file.read()
    startup = subprocess.STARTUPINFO(dwFlags=subprocess.STARTF_USESTDHANDLES)
    startup.hStdInput, startup.hStdOutput, startup.hStdError = map(int, handles.split())
    _kernel.SetConsoleCtrlHandler(_ignore, True)  # The task may take its time over a cancel, and has the last word.
    try:
        process = _winapi.CreateProcess(None, line, None, None, True, 0, None, None, startup)[0]  # type: ignore[arg-type]
    except OSError as error:
        _winapi.WriteFile(startup.hStdError, f"Cannot run {line}: {error.strerror}\r\n".encode())
        return error.winerror
    _winapi.WaitForSingleObject(process, _winapi.INFINITE)
    return ctypes.c_int32(_winapi.GetExitCodeProcess(process)).value


if __name__ == "__main__":
    if sys.argv[1] == "relay":
        sys.exit(relay(sys.argv[2]))
    notify(int(sys.argv[2]), list(map(int, sys.argv[3:])))

"""The node manager as a Windows service. Windows runs `python -m packhorse.cli.windows_service SYSTEM_FOLDER`.

Windows gives that 30 seconds to answer, even during a boot, so the node manager is imported only afterwards.
"""

import asyncio
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from subprocess import list2cmdline

import pywintypes
import servicemanager
import win32service
import win32serviceutil
import winerror

from packhorse.client.home import system_folder
from packhorse.model.errors import PackhorseError, WrongState
from packhorse.system import acls

log = logging.getLogger("packhorse")

NAME = "PackhorseNode"
_TITLE = "Packhorse node manager"
_PATIENCE_SECONDS = 120
_RESTART_MILLISECONDS = 5000
_ADVICE = {
    winerror.ERROR_ACCESS_DENIED: "Run this as an administrator.",
    winerror.ERROR_SERVICE_EXISTS: "`packhorse windows-service remove` removes it.",
}


def install() -> Path:
    """Registers the service to start at every boot, starts it, and returns the path of its log."""
    from packhorse.daemons import services

    folder = Path(system_folder(), "node")
    if not acls.is_administrator():
        raise WrongState("Only an administrator can install a service. Run this as one.")
    services.node_setup(folder)
    line = list2cmdline([sys.executable, "-I", "-m", __name__, system_folder()])
    with _service_manager("install") as (manager, stack):
        service = win32service.CreateService(
            manager, NAME, _TITLE, win32service.SERVICE_ALL_ACCESS, win32service.SERVICE_WIN32_OWN_PROCESS,
            win32service.SERVICE_AUTO_START, win32service.SERVICE_ERROR_NORMAL, line, None, False, None, None, None,
        )  # fmt: skip
        stack.callback(win32service.CloseServiceHandle, service)
        restarts = [(win32service.SC_ACTION_RESTART, _RESTART_MILLISECONDS)]  # The last is repeated.
        actions = {"ResetPeriod": 86_400, "RebootMsg": None, "Command": None, "Actions": restarts}
        win32service.ChangeServiceConfig2(service, win32service.SERVICE_CONFIG_FAILURE_ACTIONS, actions)
        win32service.StartService(service, None)
        if _settled(service) != win32service.SERVICE_RUNNING:
            raise PackhorseError(
                f"The service {NAME} is installed, but did not start. Windows' Application log says why. "
                "Is `packhorse join` still running?"
            )
    return _log_path(folder)


def remove() -> None:
    with _service_manager("remove") as (manager, stack):
        service = win32service.OpenService(manager, NAME, win32service.SERVICE_ALL_ACCESS)
        stack.callback(win32service.CloseServiceHandle, service)
        if _settled(service) != win32service.SERVICE_STOPPED:
            win32service.ControlService(service, win32service.SERVICE_CONTROL_STOP)
            if _settled(service, leaving=win32service.SERVICE_RUNNING) != win32service.SERVICE_STOPPED:
                raise PackhorseError(f"The service {NAME} has not stopped, so it was not removed.")
        win32service.DeleteService(service)


class _Service(win32serviceutil.ServiceFramework):
    _svc_name_, _svc_display_name_ = NAME, _TITLE
    _loop: asyncio.AbstractEventLoop
    _stop: asyncio.Event

    def SvcRun(self) -> None:
        """The service counts as running only once it has its folder, so whoever starts it hears of a failure."""
        from packhorse.daemons import event_loop, logs, services

        try:
            folder = services.claim("node")
            handler = RotatingFileHandler(_log_path(folder), maxBytes=2**24, backupCount=1, encoding="utf-8")
            logs.start(handler)
            event_loop.run(self._serve(folder))
        except PackhorseError as error:  # Starting it again would not help.
            log.error("%s", error)
            servicemanager.LogErrorMsg(str(error))
        except Exception as error:
            log.exception("the node manager failed")
            servicemanager.LogErrorMsg(repr(error))
            os._exit(1)  # Windows restarts only a service that ends without a word.
        self.ReportServiceStatus(win32service.SERVICE_STOP_PENDING)

    def SvcStop(self) -> None:
        self.ReportServiceStatus(win32service.SERVICE_STOP_PENDING)
        with suppress(RuntimeError):  # It has stopped by itself.
            self._loop.call_soon_threadsafe(self._stop.set)

    def GetAcceptedControls(self) -> int:
        return int(win32service.SERVICE_ACCEPT_STOP | win32service.SERVICE_ACCEPT_PRESHUTDOWN)

    def SvcOther(self, control: int) -> None:
        """The service must stop before a shutdown ends the tasks, or it would report them as failed."""
        if control == win32service.SERVICE_CONTROL_PRESHUTDOWN:
            self.SvcStop()

    async def _serve(self, folder: Path) -> None:
        from packhorse.daemons import node, services

        setup = services.node_setup(folder)
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        self.ReportServiceStatus(win32service.SERVICE_RUNNING)
        await node.serve_system_wide(folder, setup, self._stop)


@contextmanager
def _service_manager(verb: str) -> Iterator[tuple[acls.Handle, ExitStack]]:
    try:
        with ExitStack() as stack:
            manager = win32service.OpenSCManager(None, None, win32service.SC_MANAGER_ALL_ACCESS)
            stack.callback(win32service.CloseServiceHandle, manager)
            yield manager, stack
    except pywintypes.error as error:
        cause = f"{str(error.strerror).rstrip('. ')}. {_ADVICE.get(error.winerror, '')}".strip()
        raise PackhorseError(f"Cannot {verb} the service {NAME}: {cause}") from None


def _settled(service: acls.Handle, leaving: int = 0) -> int:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    passing = (win32service.SERVICE_START_PENDING, win32service.SERVICE_STOP_PENDING, leaving)
    while (state := win32service.QueryServiceStatus(service)[1]) in passing and time.monotonic() < deadline:
        time.sleep(0.05)
    return int(state)


def _log_path(folder: Path) -> Path:
    return folder / "node.log"


if __name__ == "__main__":
    os.environ["PACKHORSE_SYSTEM_DIR"] = sys.argv[1]
    servicemanager.Initialize(NAME, None)
    servicemanager.PrepareToHostSingle(_Service)
    servicemanager.StartServiceCtrlDispatcher()

"""Tells the node manager when the machine's graphical sessions change. It does nothing while they do not."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from packhorse.model.spec.desktops import Desktop
from packhorse.node.posix.graphics import logind


class DesktopWatch:
    def __init__(self, listener: Callable[[tuple[Desktop, ...]], None]) -> None:
        self._listener = listener
        self._monitor: logind.Monitor | None = None
        self._reading: asyncio.Task[None] | None = None
        self._stale = False
        if self._connect():
            listener(_desktops())  # At once, or the first tasks would be placed as if there were none.

    def retry(self) -> None:
        """logind may have started after the node manager."""
        if self._monitor is None and self._connect():
            self._changed()

    def close(self) -> None:
        if self._reading:
            self._reading.cancel()
        if self._monitor:
            asyncio.get_running_loop().remove_reader(self._monitor.descriptor)
            self._monitor.close()
            self._monitor = None

    def _connect(self) -> bool:
        with suppress(OSError):
            self._monitor = logind.Monitor()
            asyncio.get_running_loop().add_reader(self._monitor.descriptor, self._changed)
        return self._monitor is not None

    def _changed(self) -> None:
        assert self._monitor
        self._monitor.flush()
        self._stale = True
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())

    async def _read(self) -> None:
        while self._stale:
            self._stale = False
            self._listener(await asyncio.to_thread(_desktops))


def _desktops() -> tuple[Desktop, ...]:
    return tuple(dict.fromkeys(Desktop(login.seat, login.user) for login in logind.logins()))

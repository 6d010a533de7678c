"""Finds the head that a command means."""

import os
import socket
import sys
from contextlib import suppress

from packhorse.client import endpoints
from packhorse.client.home import Home, logins_file, system_folder
from packhorse.client.personal import installations
from packhorse.model.errors import Unauthenticated, Unavailable


def find(scheduler: str | None = None, token: str | None = None) -> endpoints.Endpoint:
    """The head that is named, here or by CCP_SCHEDULER; else that of a saved login; else one on this machine."""
    name = (scheduler or os.environ.get("CCP_SCHEDULER") or "").strip().lower()
    if heads := endpoints.remote_addresses(name or _latest_login()):
        from packhorse.client import logins, remote  # TLS takes long to load.

        return remote.endpoint_for(heads, token or _ambient_token() or logins.token_for(heads))
    if sys.platform == "win32":
        raise Unavailable(endpoints.NO_HEAD_ON_WINDOWS)
    home = Home()
    if os.path.isdir(os.path.join(system_folder(), "head")) and not home.runs_this_process():
        return endpoints.SystemEndpoint()
    return endpoints.LocalEndpoint(home) if name else _StartingEndpoint(home)


class _StartingEndpoint(endpoints.LocalEndpoint):
    """The personal cluster, which is started if it does not run."""

    def _reach(self, first: bool) -> socket.socket:
        if not (first and self._needs_start()):
            with suppress(*endpoints.NOT_RUNNING):
                return endpoints.connect_in(self._home.run)
        from packhorse.client.personal import supervisor

        # A command that was already waiting mends a crash, but does not undo `packhorse down`.
        supervisor.start(self._home, announce=first, unless_stopped=not first)
        return endpoints.connect_in(self._home.run)

    def _needs_start(self) -> bool:
        """Whether there is something to wait for or to replace, even if the head answers."""
        if os.path.exists(self._home.starting):
            return True
        return not self._home.runs_this_process() and installations.should_take_over(self._home)


def _latest_login() -> str:
    if not os.path.exists(logins_file()):
        return ""
    from packhorse.client import logins

    return next(reversed(logins.saved()), "")


def _ambient_token() -> str:
    if (token := os.environ.get("PACKHORSE_TOKEN")) or not (path := os.environ.get("PACKHORSE_TOKEN_FILE")):
        return token or ""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read(1000)
    except OSError as error:
        raise Unauthenticated(f"Cannot read the token in {path}: {error.strerror}.") from None

"""What each daemon of a personal cluster does to keep the cluster whole, while no command is there to do it."""

import asyncio
import fcntl
import logging
import math
import os
import shutil
import subprocess
import time
from contextlib import suppress

from packhorse.client import machines
from packhorse.client.home import Home
from packhorse.client.personal import installations, orphans, shims, supervisor
from packhorse.client.personal.installations import Installation
from packhorse.model.errors import PackhorseError
from packhorse.node.posix.teardown import end_personal_node

log = logging.getLogger("packhorse")

_LOOK_SECONDS = 1
_ROUND_SECONDS = 15
"""A daemon that is missing twice in a row is started again: well before a node would count as unreachable."""
_SETTLING_SECONDS = 3
"""An installer writes one file after another."""
_TAKE_OVER = """
import sys
import packhorse.head.server, packhorse.node.manager  # If the installation is broken, nothing is stopped.
from packhorse.client.home import Home
from packhorse.client.personal import supervisor
from packhorse.system.entry import guarded
guarded(lambda: supervisor.start(Home(sys.argv[1]), unless_stopped=True))
"""


class Upkeep:
    def __init__(self, home: Home, daemon: str, lock: int) -> None:
        self._home, self._daemon, self._lock = home, daemon, lock
        self._installation = installations.own()
        self._missed: set[str] = set()
        self._successor: Installation | None = None
        self._take_over_at = math.inf
        self._local_folder = supervisor.local_folder(home)
        if self._local_folder:  # systemd-tmpfiles spares a folder that is locked.
            fcntl.flock(os.open(self._local_folder, os.O_RDONLY), fcntl.LOCK_SH)

    async def watch(self, stop: asyncio.Event) -> None:
        """Set `stop` if the cluster's folder is removed. The folder may be slow, so a thread looks at it."""
        round_at = time.monotonic() + _ROUND_SECONDS
        while await asyncio.to_thread(self._is_in_place):
            with suppress(PackhorseError, OSError):
                await asyncio.to_thread(self._follow_installation)
                if time.monotonic() >= round_at:
                    round_at = time.monotonic() + _ROUND_SECONDS
                    await asyncio.to_thread(self._make_round)
            await asyncio.sleep(_LOOK_SECONDS)
        stop.set()

    def leave(self) -> None:
        """A daemon that stops leaves the tasks to its successor, unless no successor could find them."""
        if self._is_in_place():
            return
        if os.path.islink(self._home.run):
            log.warning("the local folder %s was removed; starting afresh", self._local_folder)
            with suppress(PackhorseError, OSError):
                supervisor.start(self._home, unless_stopped=True)
                return
        # A command that makes a new cluster here kills this process before it starts any runner.
        if supervisor.running_pid(self._home, supervisor.HEAD) is None:
            for sockets in orphans.socket_folders(self._home):
                end_personal_node(sockets)
        if self._local_folder:
            shutil.rmtree(self._local_folder, ignore_errors=True)

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._lock), os.stat(supervisor.lock_path(self._home, self._daemon)))
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # A file server that is away, or a ticket that has expired, has removed nothing.
            return True

    def _make_round(self) -> None:
        home = self._home
        machines.claim(home.state)
        shims.mend(home)
        if self._local_folder:  # Other cleaners of /tmp go by age alone.
            for folder, _, names in os.walk(self._local_folder):
                for name in (".", *names):
                    with suppress(FileNotFoundError):
                        os.utime(os.path.join(folder, name))
        daemons = supervisor.read_layout(home).daemons(home)
        missing = {daemon for daemon in daemons if supervisor.running_pid(home, daemon) is None}
        missed, self._missed = self._missed, missing
        if missing & missed and self._installation.is_intact() and not os.path.exists(home.stopped):
            log.warning("starting %s again", ", ".join(sorted(missing)))
            supervisor.start(home, unless_stopped=True)

    def _follow_installation(self) -> None:
        """If ours has been changed or removed, have what is there now, or else the spare, replace the daemons."""
        if self._installation.is_intact():
            return
        known = filter(None, (self._installation, installations.recorded(self._home, installations.SPARE)))
        successor = next((now for each in known if (now := each.as_it_is_now()).stamp), None)
        if successor != self._successor:
            self._successor, self._take_over_at = successor, time.monotonic() + _SETTLING_SECONDS
        if successor and time.monotonic() >= self._take_over_at:
            self._take_over_at = time.monotonic() + 4 * _ROUND_SECONDS
            log.warning("the installation has changed; handing over to %s", os.fsdecode(successor.python))
            subprocess.Popen([successor.python, "-P", "-c", _TAKE_OVER, self._home.root], start_new_session=True)

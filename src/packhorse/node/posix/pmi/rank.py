"""The runner's part: it gives its rank two sockets, and hands them to the node's MPI server if the rank uses either.

So a step that is not MPI has no server. The first runner to need one forks it, which makes it a process of that
runner's attempt: the user's, within the job's limits, and none of the node manager's business.
"""

import hashlib
import math
import os
import select
import shutil
import socket
from collections.abc import MutableMapping
from contextlib import ExitStack, suppress

from packhorse.model.protocol.messages import Outcome, Start
from packhorse.node import mpi
from packhorse.node.posix.duties import Abort, Duty
from packhorse.node.posix.pmi import server
from packhorse.node.posix.stdio.attachment import Attachment
from packhorse.node.refusals import LaunchError

_RETRY_SECONDS = 0.005


class Rank(Duty):
    def __init__(
        self, order: Start, attachment: Attachment, poll: "select.poll", env: MutableMapping[str, str]
    ) -> None:
        assert order.step
        assert order.step.world
        self._order, self._rank = order, order.step.rank
        self._world = world = order.step.world
        self._attachment, self._poll, self.wake_at = attachment, poll, 0.0
        self._address = b"\0packhorse-" + hashlib.sha256(f"{world.name} {order.node}".encode()).hexdigest().encode()
        self._watched: set[socket.socket] = set()
        self._lifeline: socket.socket | None = None
        self._server_pid = 0
        """Set if this runner has forked the server."""
        self._folder, self._over = "", False
        try:
            with ExitStack() as undo:
                self._pmi, self._theirs = map(undo.enter_context, socket.socketpair())
                self._port = undo.enter_context(socket.create_server(("127.0.0.1", 0)))
                undo.pop_all()
        except OSError as error:
            raise LaunchError(f"cannot make its sockets for MPI: {os.strerror(error.errno or 0)}.") from None
        self._port.setblocking(False)
        port = self._port.getsockname()[1]
        if world.is_lone:
            env.update(mpi.lone_pmi_variables(world, port))
        elif world.offer.pmi:
            self._theirs.set_inheritable(True)
            env.update(mpi.pmi_variables(world, self._rank, self._theirs.fileno()))
        if world.offer.pmix:
            env.update(mpi.pmix_variables(world, self._rank, order.node, port))
            with suppress(OSError):  # Open MPI leaves its files behind when it is killed.
                os.mkdir(folder := mpi.SCRATCH_PREFIX + os.urandom(8).hex(), 0o700)
                self._folder = folder
                env.update({name: folder for name in mpi.SCRATCH_VARIABLES if name not in env})
        if world.offer.pmi and world.offer.pmix:
            env.update({name: value for name, value in mpi.PREFERRING_PMI.items() if name not in env})
        self._watch(self._pmi, self._port)

    def tend(self, now: float) -> Abort | None:
        self._theirs.close()
        self.wake_at = math.inf
        if self._lifeline:
            return self._hear_server(self._lifeline)
        if not self._over and self._is_calling():
            try:
                self._hand_over()
            except (ConnectionError, BlockingIOError):  # Another runner is starting the server, or it is just leaving.
                self.wake_at = now + _RETRY_SECONDS
            except OSError as error:
                return Abort(f"its MPI server could not be started: {error.strerror}.", Outcome.BROKEN)
        return None

    def command_ended(self) -> list[int]:
        self._over = True
        self._hang_up()
        return [self._server_pid] if self._server_pid else []

    def close(self) -> None:
        self.command_ended()
        for each in (self._pmi, self._theirs, self._port):
            each.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _is_calling(self) -> bool:
        if _peek(self._pmi) == b"":  # It has closed its end.
            self._watch(self._port)
        ready = select.poll()
        for each in self._watched:
            ready.register(each, select.POLLIN)
        return bool(ready.poll(0))

    def _hand_over(self) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            try:
                listener.bind(self._address)
            except OSError:  # Another runner was first.
                pass
            else:
                listener.listen(self._world.size)
                self._server_pid = server.start(self._order, self._world, listener, self._folder)
            sockets = [self._pmi.fileno(), self._port.fileno(), self._attachment.open_exchange()]
            self._lifeline = server.join(self._address, self._rank, sockets)
        self._watch(self._lifeline)

    def _hear_server(self, lifeline: socket.socket) -> Abort | None:
        if (word := _peek(lifeline)) is None:
            return None
        self._hang_up()
        if word in (server.KILL, server.DOOMED):
            self._over = True
            return Abort("", Outcome.EXITED) if word == server.KILL else None
        if self._server_pid and not self._world.is_lone:  # It never leaves before the rank that started it.
            return Abort("its MPI server was killed.", Outcome.BROKEN)
        self._watch(self._pmi, self._port)
        return None

    def _hang_up(self) -> None:
        self._watch()
        if self._lifeline:
            self._lifeline.close()
            self._lifeline = None

    def _watch(self, *sockets: socket.socket) -> None:
        """Have the runner's poll wait for these, and no others of ours."""
        for each in self._watched.difference(sockets):
            self._poll.unregister(each)
        for each in sockets:
            self._poll.register(each, select.POLLIN)
        self._watched = set(sockets)


def _peek(source: socket.socket) -> bytes | None:
    """The next byte. Empty at the end, and None for not yet."""
    try:
        return source.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None
    except ConnectionError:
        return b""

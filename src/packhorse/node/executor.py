"""The node manager's whole view of the operating system."""

from collections.abc import Callable
from typing import Protocol

from packhorse.model.protocol.hooks import Flaw
from packhorse.model.protocol.messages import CheckHooks, Control, OpenSplice, Report, RunHook, Start, Stop, WorkUse
from packhorse.model.spec.desktops import Session
from packhorse.node.core import Condition, DesktopsSeen, Faltered

Listener = Callable[[Report | Faltered | Condition | DesktopsSeen], None]


class Peer(Protocol):
    """The client at the far end of a splice."""

    async def send(self, frame: bytes) -> None:
        """Waits while the client is behind."""

    async def receive(self) -> bytes | None:
        """None once the splice has broken."""


class Executor(Protocol):
    """A system that has no use for `control`, `splice`, `prune` or `forget` inherits them, and they do nothing."""

    def adopt(self, listener: Listener) -> dict[str, Report | None]:
        """Take over the work that an earlier node manager left. All later news goes to `listener`."""

    def unenforced(self) -> dict[str, str]:
        """The limits to which the system does not hold tasks here, and why."""

    def watch_desktops(self) -> None:
        """Tell the listener of the graphical sessions, now and whenever they may have changed."""

    def start(self, order: Start | RunHook) -> None: ...

    def stop(self, order: Stop) -> None: ...

    def control(self, order: Control) -> None:
        """Signal, suspend or resume the work. The head refuses that for a system that cannot."""
        return

    def destroy(self, work_id: str) -> None:
        """Kill all that belongs to the work, without its runner's help."""

    def progress(self, work_id: str) -> Report | None:
        """The results so far and the sub-task that runs; None if the work has ended. It hands nothing back."""

    def abandon(self, work_id: str) -> Report:
        """The report that ends work whose processes will not die."""

    async def peek(self, work_id: str) -> bytes:
        """The end of what the running sub-task has written. The caller limits the wait."""

    async def measure(self, job_id: int | None) -> list[WorkUse]:
        """The use so far of each attempt that runs, of one job or of all."""

    async def splice(self, request: OpenSplice, peer: Peer) -> None:
        """Serve the request's purpose for as long as the splice lasts."""
        return

    def prune(self) -> None:
        """Delete what has long waited for a client."""
        return

    def graphical_sessions(self) -> list[Session]:
        """Called in a thread, as it may block."""

    def check_hooks(self, subject: CheckHooks) -> list[Flaw]:
        """Called in a thread, as it may block."""

    def forget(self, work_id: str) -> None:
        """Delete what is kept of work that has ended, apart from its output."""
        return

    async def close(self) -> None:
        """Release what is idle. Running work carries on."""

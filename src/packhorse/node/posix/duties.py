"""What a runner tends while an attempt lives, such as its attached streams or its memory limit."""

from typing import NamedTuple, Protocol

from packhorse.model.protocol.messages import Outcome


class Abort(NamedTuple):
    """A duty's demand that all of the attempt be killed. Unless it was stopped or timed out, it takes this outcome."""

    message: str
    outcome: Outcome = Outcome.BROKEN


class Duty(Protocol):
    """One that waits for descriptors registers them with the runner's poll."""

    wake_at: float
    """When it is to be tended at the latest, on the monotonic clock."""

    def tend(self, now: float) -> Abort | None:
        """Called whenever the runner wakes, for whatever reason. It must not block."""

    def close(self) -> Abort | None:
        """Called once, when the attempt and its epilogs have gone, or if it could not be started."""

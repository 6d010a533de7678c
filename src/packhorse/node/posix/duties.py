"""What a runner tends while an attempt lives, such as its attached streams or its memory limit."""

import math
from typing import NamedTuple

from packhorse.model.protocol.messages import Outcome


class Abort(NamedTuple):
    """A duty's demand that all of the attempt be killed. Unless it was stopped or timed out, it takes this outcome."""

    message: str
    outcome: Outcome = Outcome.STREAM_FAILED


class Duty:
    """A part of the runner's loop. One that waits for descriptors registers them with the runner's poll."""

    wake_at = math.inf
    """When it is to be tended at the latest, on the monotonic clock."""

    def tend(self, now: float) -> Abort | None:
        """Called whenever the runner wakes, for whatever reason. It must not block."""
        raise NotImplementedError

    def command_ended(self) -> list[int]:
        """Called when the task's own process has. Returns any of the duty's own, which will leave by themselves."""
        return []

    def close(self) -> Abort | None:
        """Called once, when the attempt and its epilogs have gone, or if it could not be started."""
        return None

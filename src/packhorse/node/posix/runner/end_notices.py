"""The line that tells a batch script's output why it broke off. People and programs search for Slurm's words."""

import os
import select
import time
from contextlib import suppress

from packhorse.model import text
from packhorse.model.protocol.messages import Stop, Work
from packhorse.model.reasons import EndCause

_CAUSES: dict[EndCause | None, str] = {
    EndCause.TIME_LIMIT: " DUE TO TIME LIMIT",
    EndCause.PREEMPTION: " DUE TO PREEMPTION",
    EndCause.NODE_FAILURE: " DUE TO NODE FAILURE",
    EndCause.NODE_WITHDRAWN: " DUE TO NODE FAILURE",
}


def of_stop(order: Work, stop: Stop) -> str:
    cause = _CAUSES.get(stop.cause, " DUE TO JOB REQUEUE" if stop.requeued else "")
    return f"*** JOB {order.job_id} ON {order.node} CANCELLED AT {time.strftime('%Y-%m-%dT%H:%M:%S')}{cause} ***"


def of_memory(order: Work) -> str:
    return f"Detected 1 oom-kill event(s) in StepId={order.job_id}.batch. Its limit was {order.memory_mb:,} MB."


def write(stream: int, notice: str) -> None:
    """The stream may be a full pipe, whose reader is the runner itself."""
    poll = select.poll()
    poll.register(stream, select.POLLOUT)
    if poll.poll(0):
        with suppress(OSError):
            os.write(stream, text.to_bytes(f"slurmstepd: error: {notice}\n"))

"""The id of an array is also that of its last element. To a command it stands for all of them, as in Slurm."""

import time
from collections.abc import Iterable

from packhorse.client.calls import Client
from packhorse.model import api
from packhorse.model.api import JobInfo
from packhorse.model.errors import WrongState
from packhorse.model.spec.states import JobState

LIVE = [state for state in JobState if not state.ended]
UNSUCCESSFUL = [JobState.FAILED, JobState.CANCELED]


def is_array(job: JobInfo) -> bool:
    return job.element is not None and job.element.array_id == job.id


def members(client: Client, array_id: int, states: Iterable[JobState]) -> list[JobInfo]:
    """Newest first, and with the elements that share a record as one."""
    return list(client.jobs(api.JobFilter(array=array_id, state=list(states), folded=True)))


def act(client: Client, array_id: int, states: list[JobState], action: str, body: api.ForElements) -> bool:
    """Make a request of the elements in these states, and say whether there were any.

    Those that wait go first, or a cancel would let them start.
    """
    from packhorse.slurm import ids

    found = members(client, array_id, states)
    for job in sorted(found, key=lambda job: (bool(job.allocation), job.id)):
        try:
            ids.act(client, job, "POST", f"/{action}", body, lambda now: now.state in states)
        except WrongState:
            if client.job(job.id).state in states:  # Otherwise it has moved on since it was listed.
                raise
    return bool(found)


def wait(client: Client, array_id: int, timeout: float | None) -> JobInfo:
    """The element that decides how the array stands: one that is live, else one that did not finish, else the last."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while live := _newest(client, array_id, LIVE):
        if not (job := client.wait(live.id, max(0, deadline - time.monotonic()))).state.ended:
            return job
    return _newest(client, array_id, UNSUCCESSFUL) or client.job(array_id)


def _newest(client: Client, array_id: int, states: list[JobState]) -> JobInfo | None:
    return next(client.jobs(api.JobFilter(array=array_id, state=states, folded=True, limit=1)), None)

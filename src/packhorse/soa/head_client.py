"""The broker's dealings with the head. They have a thread of their own, so calls flow while the head is away."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from packhorse.client.calls import Client
from packhorse.model import api
from packhorse.model.errors import InvalidRequest, NotAllowed, NotFound, PackhorseError, WrongState
from packhorse.model.spec.states import JobState, TaskState
from packhorse.model.spec.values import Resources
from packhorse.soa.events import Attempt, Event, Exclude, ExclusionRefused, JobEnded, Order, Poll, Resize, Retire

POLL_SECONDS = 1
_TASK_ID = 1
_MESSAGE_CHARACTERS = 1000


class HeadClient:
    def __init__(self, client: Client, job_id: int, tell: Callable[[Event], object]) -> None:
        self.orders: SimpleQueue[Order] = SimpleQueue()
        self._client, self._job_id, self._tell = client, job_id, tell
        self._last_result = 0

    def run(self) -> None:
        while True:
            due = time.monotonic() + POLL_SECONDS
            with suppress(Empty):
                while (remaining := due - time.monotonic()) > 0:
                    self._persist(self._carry_out, self.orders.get(timeout=remaining))
            self._persist(self._poll)

    def _persist(self, action: Callable[..., None], *orders: Order) -> None:
        complained = False
        while True:
            try:
                return action(*orders)
            except PackhorseError as error:
                if not complained:
                    warn(self._job_id, f"{error} Trying again.")
                complained = True
                time.sleep(POLL_SECONDS)

    def _carry_out(self, order: Order) -> None:
        with suppress(WrongState, NotFound, NotAllowed):  # The next poll will say what has ended.
            match order:
                case Resize(hosts):
                    self._client.modify_job(self._job_id, api.JobChange(spec={"target_resources": hosts}))
                case Retire(number, reason):
                    how = api.TaskAction(subtask=number, message=reason)
                    self._client.act_on_task(self._job_id, _TASK_ID, "finish", how)
                case Exclude():
                    self._exclude(order)

    def _exclude(self, order: Exclude) -> None:
        try:
            self._client.modify_job(self._job_id, api.JobChange(exclude_nodes=[order.node]))
        except InvalidRequest as error:  # The list is at ExcludedNodesLimit, or too few nodes would be left.
            self._tell(ExclusionRefused(order, str(error)))
        else:
            warn(self._job_id, f"{order.node} is excluded. {_one_line(order.reason)}")

    def _poll(self) -> None:
        try:
            job = self._client.job(self._job_id)
        except (NotFound, NotAllowed) as error:  # With a token that has been revoked, we would never hear of the end.
            self._tell(JobEnded(str(error)))
            return
        if job.state.ended or job.state in (JobState.CANCELING, JobState.FINISHING):
            self._tell(JobEnded(f"Job {job.id} is {job.state}. {job.error_message}".strip()))
            return
        running = self._client.running(job.id)
        ended = list(self._client.results(job.id, api.ResultFilter(after=self._last_result)))
        self._last_result = ended[-1].sequence if ended else self._last_result
        minimum = (job.spec.resources or Resources()).min or 1
        self._tell(Poll(nodes=list(job.allocation), running=_hosts(running), ended=_hosts(ended), minimum=minimum))


def stop_job(client: Client, job_id: int, reason: str, *, failed: bool = True) -> bool:
    """Whether the job is ending. If the head is away, the job's next host will find no broker, and try again."""
    try:
        with suppress(WrongState):
            client.stop_job(job_id, "cancel" if failed else "finish", api.JobStop(message=_one_line(reason)))
    except PackhorseError:
        return False
    return True


def warn(job_id: int, text: str) -> None:
    with suppress(OSError):  # The terminal may have gone with the client.
        print(f"packhorse: job {job_id}: {text}", file=sys.stderr, flush=True)


def _one_line(text: str) -> str:
    """Of a traceback, only the exception stays."""
    first, *rest = text.splitlines()
    return " ".join([first, *rest[-1:]]).replace("\0", "")[:_MESSAGE_CHARACTERS]


def _hosts(results: list[api.Result]) -> list[Attempt]:
    """A template may have added tasks of its own to the job."""
    ours = (result for result in results if result.task_id == _TASK_ID)
    return [Attempt(next(iter(result.nodes), ""), result.subtask_id, _failure(result)) for result in ours]


def _failure(result: api.Result) -> str:
    """A host that nobody stopped has failed even if it exits with 0, as a script that stands for Python may."""
    unasked = result.state is TaskState.FINISHED and not result.error_message
    if result.state is not TaskState.FAILED and not unasked:
        return ""
    output = result.output.decode(errors="replace").strip()
    return f"{result.error_message or 'It exited with 0.'}\n{output}".strip()

"""One method for each route of /api/v1. Lists arrive page by page, behind an iterator."""

import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from packhorse.client.endpoints import Endpoint
from packhorse.client.transport import Transport
from packhorse.model import api
from packhorse.model.api import ClusterInfo, HistoryEntry, JobInfo, Receipt, Result, TaskInfo
from packhorse.model.errors import Rejected, WrongState
from packhorse.model.messages import EXCERPT_BYTES
from packhorse.model.specs import TaskSpec
from packhorse.model.states import JobState

Item = TypeVar("Item")

_LONG_POLL_SECONDS = 30


class Client:
    def __init__(self, endpoint: Endpoint, retry_seconds: float = 30, reply_seconds: float = 120) -> None:
        self._transport = Transport(endpoint, retry_seconds, reply_seconds)

    def close(self) -> None:
        self._transport.close()

    def create_job(self, job: api.NewJob, key: str | None = None) -> Receipt:
        return self._change("POST", "/jobs", job, key)

    def modify_job(self, job_id: int, change: api.JobChange) -> Receipt:
        return self._change("PATCH", f"/jobs/{job_id}", change)

    def act_on_job(self, job_id: int, action: Literal["submit", "requeue", "clone"]) -> Receipt:
        return self._change("POST", f"/jobs/{job_id}/{action}")

    def retry(self, job_id: int) -> Receipt:
        """Requeue a job that has ended. Requeueing one that runs would interrupt it."""
        state = self.job(job_id).state
        if state is JobState.FINISHED:
            raise WrongState(f"Job {job_id} is Finished, so nothing of it is left to run again.")
        if not state.ended and state is not JobState.CANCELING:
            raise WrongState(f"Job {job_id} is still {state}. It can be retried when it has ended.")
        return self.act_on_job(job_id, "requeue")

    def stop_job(self, job_id: int, action: Literal["cancel", "finish"], how: api.JobStop) -> Receipt:
        return self._change("POST", f"/jobs/{job_id}/{action}", how)

    def add_task(self, job_id: int, spec: TaskSpec) -> Receipt:
        return self._change("POST", f"/jobs/{job_id}/tasks", spec)

    def act_on_task(
        self, job_id: int, task_id: int, action: Literal["cancel", "finish", "requeue"], how: api.TaskAction
    ) -> Receipt:
        return self._change("POST", f"/jobs/{job_id}/tasks/{task_id}/{action}", how)

    def job(self, job_id: int, wait: float = 0) -> JobInfo:
        return self._transport.call("GET", f"/jobs/{job_id}", JobInfo, api.Wait(wait=wait), wait=wait)

    def wait(self, job_id: int, timeout: float | None = None) -> JobInfo:
        """The job once it has ended, or as it stands when the time is up."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            job = self.job(job_id, min(max(0, deadline - time.monotonic()), _LONG_POLL_SECONDS))
            if job.state.ended or time.monotonic() >= deadline:
                return job

    def jobs(self, wanted: api.JobFilter) -> Iterator[JobInfo]:
        return self._pages("/jobs", list[JobInfo], wanted, lambda last: {"before": last.id})

    def history(self, job_id: int) -> Iterator[HistoryEntry]:
        return self._pages(f"/jobs/{job_id}/history", list[HistoryEntry], api.Page(), lambda last: {"after": last.id})

    def tasks(self, job_id: int) -> Iterator[TaskInfo]:
        return self._pages(f"/jobs/{job_id}/tasks", list[TaskInfo], api.Page(), lambda last: {"after": last.id})

    def task(self, job_id: int, task_id: int) -> TaskInfo:
        return self._transport.call("GET", f"/jobs/{job_id}/tasks/{task_id}", TaskInfo)

    def subtasks(self, job_id: int, task_id: int) -> Iterator[Result]:
        path = f"/jobs/{job_id}/tasks/{task_id}/subtasks"
        return self._pages(path, list[Result], api.Page(), lambda last: {"after": last.subtask_id})

    def subtask(self, job_id: int, task_id: int, number: int) -> Result:
        return self._transport.call("GET", f"/jobs/{job_id}/tasks/{task_id}/subtasks/{number}", Result)

    def results(self, job_id: int, wanted: api.ResultFilter) -> Iterator[Result]:
        return self._pages(f"/jobs/{job_id}/results", list[Result], wanted, lambda last: {"after": last.sequence})

    def running(self, job_id: int) -> list[Result]:
        return self._transport.call("GET", f"/jobs/{job_id}/running", list[Result])

    def output(self, job_id: int, run: Result, query: api.OutputQuery) -> Iterator[bytes]:
        excerpt, size = (run.error_output, run.error_output_size) if query.stderr else (run.output, run.output_size)
        if run.sequence and size <= 2 * EXCERPT_BYTES:  # The result carries all of it.
            return iter([excerpt[query.offset :]])
        return self._transport.stream(f"/jobs/{job_id}/tasks/{run.task_id}/subtasks/{run.subtask_id}/output", query)

    def cluster(self) -> ClusterInfo:
        return self._transport.call("GET", "/cluster", ClusterInfo)

    def parameters(self) -> dict[str, str]:
        return self._transport.call("GET", "/cluster/parameters", dict[str, str])

    def set_parameters(self, values: dict[str, str]) -> Receipt:
        return self._change("PATCH", "/cluster/parameters", api.ParameterChange(values=values))

    def variables(self) -> dict[str, str]:
        return self._transport.call("GET", "/cluster/variables", dict[str, str])

    def set_variables(self, values: dict[str, str | None]) -> Receipt:
        return self._change("PATCH", "/cluster/variables", api.VariableChange(values=values))

    def purge(self, days: float | None) -> None:
        self._change("POST", "/cluster/purge", api.Purge(days=days))

    def shut_down(self, patience: float) -> None:
        self._transport.call("POST", "/cluster/shutdown", Receipt, wait=patience)

    def create_token(self, user: str) -> str:
        return self._transport.call("POST", "/tokens", api.Token, api.NewToken(user=user)).token

    def _change(self, method: str, path: str, body: Struct | None = None, key: str | None = None) -> Receipt:
        receipt = self._transport.call(method, path, Receipt, body, key=key)
        if receipt.rejection:
            error = Rejected(f"Job {receipt.job_id} failed validation. {receipt.rejection}")
            error.job_id = receipt.job_id
            raise error
        return receipt

    def _pages(
        self,
        path: str,
        page: type[list[Item]],
        query: api.Page | api.JobFilter,
        beyond: Callable[[Item], dict[str, Any]],
    ) -> Iterator[Item]:
        while True:
            items = self._transport.call("GET", path, page, query)
            yield from items
            if len(items) < query.limit:
                return
            query = replace(query, **beyond(items[-1]))

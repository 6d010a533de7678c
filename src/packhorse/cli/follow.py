"""Watches a job to its end, and copies its tasks' output as it comes."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress

from packhorse.cli.display import Screen, screen
from packhorse.client.calls import Client
from packhorse.model import api
from packhorse.model.api import JobInfo, Result
from packhorse.model.errors import Unavailable

_QUICKEST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.15, 0.5


class Output:
    """Writes each run's output once: whole when the run ends, or as it grows while few enough runs are live."""

    def __init__(self, client: Client, job_id: int, *, live_limit: int, only: tuple[int, ...] = ()) -> None:
        self._client, self._job_id, self._live_limit = client, job_id, live_limit
        self._only = only
        """A task id, and perhaps a sub-task id."""
        self._after = 0
        self._written: dict[tuple[str | None, bool], int] = {}
        self.has_written = False

    def skip_past(self) -> None:
        for result in self._client.results(self._job_id, api.ResultFilter(with_output=True)):
            self._after = result.sequence

    def copy(self, job: JobInfo, to: Screen, *, whole_lines: bool = True) -> None:
        for result in self._client.results(self._job_id, api.ResultFilter(after=self._after, with_output=True)):
            self._after = result.sequence
            if self._is_wanted(result):
                self._copy_ended(result, to)
        if not job.state.ended and (self._only or job.counts.running <= self._live_limit):
            live = list(filter(self._is_wanted, self._client.running(self._job_id)))
            # Half a line is written only if no other run, live or still to come, can break into it.
            alone = len(self._only) == 2 or job.counts.total - job.counts.ended <= 1
            for run in live if len(live) <= self._live_limit else ():
                self._copy_live(run, to, whole_lines=whole_lines and not (alone and len(live) == 1))

    def _note(self, run: Result, text: str, to: Screen) -> None:
        to.write(sys.stderr.buffer, f"packhorse: {self._job_id}.{run.task_id}.{run.subtask_id} {text}\n".encode())

    def _is_wanted(self, run: Result) -> bool:
        return (run.task_id, run.subtask_id)[: len(self._only)] == self._only

    def _copy_ended(self, run: Result, to: Screen) -> None:
        if run.retries:
            self._note(run, f"ran {run.retries + 1} times. Only the last run's output is kept.", to)
        for stderr, stream in ((False, sys.stdout), (True, sys.stderr)):
            query = api.OutputQuery(stderr=stderr, offset=self._written.pop((run.attempt, stderr), 0))
            for chunk in self._client.output(self._job_id, run, query):
                to.write(stream.buffer, chunk)
                self.has_written |= bool(chunk)

    def _copy_live(self, run: Result, to: Screen, *, whole_lines: bool) -> None:
        for stderr, stream in ((False, sys.stdout), (True, sys.stderr)):
            key, held = (run.attempt, stderr), b""
            query = api.OutputQuery(stderr=stderr, offset=self._written.get(key, 0), attempt=run.attempt)
            # If the head restarts meanwhile, the next round goes on from what was written.
            with suppress(Unavailable):
                for chunk in self._client.output(self._job_id, run, query):
                    held += chunk
                    if ready := held.rfind(b"\n") + 1 if whole_lines else len(held):
                        to.write(stream.buffer, held[:ready])
                        self.has_written = True
                        self._written[key], held = self._written.get(key, 0) + ready, held[ready:]


def watch(
    client: Client,
    job_id: int,
    output: Output | None = None,
    *,
    timeout: float | None = None,
    each_round: Callable[[], None] = lambda: None,
) -> JobInfo:
    """The job once it has ended, or as it stands when the time is up."""
    if output is None and not sys.stderr.isatty():
        return client.wait(job_id, timeout)
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    pause = _QUICKEST_POLL_SECONDS
    with screen() as shown:
        while True:
            each_round()
            job = client.job(job_id, max(0, min(pause, deadline - time.monotonic())))
            if output:
                output.copy(job, shown)
            shown.update(job)
            if job.state.ended or time.monotonic() >= deadline:
                return job
            pause = min(pause * 1.1, _SLOWEST_POLL_SECONDS)

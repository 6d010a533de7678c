"""`packhorse run --keep-order`."""

from packhorse.cli.jobs.follow import Output
from packhorse.client.calls import Client
from packhorse.model import api
from packhorse.model.api import JobInfo, Result
from packhorse.model.spec.states import JobState, TaskState

_FEWEST = 16


class OrderedOutput(Output):
    """Writes the runs of a job's one task by their ids. Those that end early wait on their nodes, and not here."""

    def __init__(self, client: Client, job_id: int, *, tagged: bool) -> None:
        super().__init__(client, job_id, live_limit=1, tagged=tagged)
        self._written = 0
        self._unfinished = 0

    def copy(self, job: JobInfo, *, once: bool = False) -> None:
        if not job.state.ended:
            self._follow()
        limit = _FEWEST
        while runs := self._next_runs(limit):
            for run in runs:
                if not (run.state.ended or job.state.ended):
                    if run.attempt and not run.sequence:
                        self._copy_live(job, run, whole_lines=False)
                    return
                if run.sequence and run.attempt:
                    self._copy_ended(run)
                self._written = run.subtask_id
                self._unfinished += run.state is not TaskState.FINISHED
            limit = min(4 * limit, api.PAGE_SIZE)
        if job.state is JobState.FINISHED and self._unfinished > job.counts.total - job.counts.finished:
            self._fault(f"A run was started again after its turn. `packhorse logs {job.id}` has its output.")

    def _next_runs(self, limit: int) -> list[Result]:
        path, page = f"/jobs/{self._job_id}/tasks/1/subtasks", api.Page(after=self._written, limit=limit)
        return self._client.transport.call("GET", path, list[Result], page)

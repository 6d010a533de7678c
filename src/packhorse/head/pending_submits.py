"""Makes a request that submits a job wait for the submission filter.

Its receipt is stored with the job, before the filter has run, so it is marked as undecided. The commit that stores
the result also puts it in the receipt. A request that is repeated with its key thus hears the same.
"""

import asyncio
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from packhorse.model.api import Receipt
from packhorse.model.spec.states import JobState
from packhorse.scheduler import events
from packhorse.scheduler.core import Decisions
from packhorse.store.writes import Rejection

_UNDECIDED = "The job still waits for the submission filter, which may yet refuse it."
_SUBMITTING = (events.CreateJob, events.SubmitJob, events.RequeueJob)
_PATIENCE_SECONDS = 100
"""Less than our clients wait for a reply."""


class PendingSubmits:
    def __init__(self) -> None:
        self._awaited: dict[int, asyncio.Future[Rejection]] = {}

    def expect(self, filter_requests: Iterable[events.FilterRequest]) -> None:
        for each in filter_requests:
            if each.kind is events.Filter.SUBMISSION and each.job_id not in self._awaited:
                self._awaited[each.job_id] = asyncio.get_running_loop().create_future()

    def mark(self, event: events.Event, answer: object) -> None:
        if (
            isinstance(answer, Receipt)
            and (answer.array_id or answer.job_id) in self._awaited
            and isinstance(event, _SUBMITTING)
        ):
            answer.undecided = True

    def reached(self, decisions: Decisions) -> dict[int, Rejection]:
        """The rejection, if any, of each job that these decisions take past the filter."""
        if not self._awaited:
            return {}
        fields = decisions.rejected_fields
        return {
            job.id: (job.error_message if job.state is JobState.FAILED else "", fields.get(job.id, ""))
            for job in decisions.changes.jobs.values()
            if job.id in self._awaited and job.state is not JobState.EXTERNAL_VALIDATION
        }

    def announce(self, reached: Mapping[int, Rejection]) -> None:
        for job_id, rejection in reached.items():
            self._awaited.pop(job_id).set_result(rejection)

    async def complete(self, receipt: Receipt) -> Receipt:
        if not receipt.undecided:
            return receipt
        decision = self._awaited.get(receipt.array_id or receipt.job_id)
        try:
            text, field = await asyncio.wait_for(asyncio.shield(decision), _PATIENCE_SECONDS) if decision else ("", "")
        except TimeoutError:
            return replace(receipt, notes=[*receipt.notes, _UNDECIDED])
        return replace(receipt, undecided=False, rejection=text, rejected_field=field)

"""Puts a change to a submitted job before the submission filter, and then asks for the change again."""

import asyncio
from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

from msgspec.structs import replace

from packhorse.model.api import Receipt
from packhorse.scheduler.admission.reviews import Unreviewed
from packhorse.scheduler.events import Change, FilterRequest, FilterResult, Review


class Reviews:
    def __init__(self, filter_requests: asyncio.Queue[FilterRequest]) -> None:
        self._requests = filter_requests
        self._answers: dict[str, asyncio.Future[FilterResult]] = {}
        self._turns: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    async def carry_out(self, event: Change, ask: Callable[[Change], Awaitable[Receipt]]) -> Receipt:
        """The changes to one job take turns, since each would outdate what the filter saw of the others."""
        async with self._turns.setdefault(event.job_id, asyncio.Lock()):
            while True:
                try:
                    return await ask(event)
                except Unreviewed as unreviewed:
                    event = replace(event, review=await self._ask(unreviewed.question))

    def hear(self, answer: FilterResult) -> None:
        if not (awaited := self._answers.pop(answer.id)).done():  # Its caller may have left.
            awaited.set_result(answer)

    async def _ask(self, question: FilterRequest) -> Review:
        assert question.proposal
        answer = self._answers[question.id] = asyncio.get_running_loop().create_future()
        self._requests.put_nowait(question)
        return Review(question.proposal, await answer)

"""Sends the stored notices, one at a time. Each is deleted once sent, so a crash may repeat one but loses none."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from msgspec.structs import replace
from sqlalchemy.exc import DBAPIError

from packhorse.head import smtp
from packhorse.head.commit_loop import Head
from packhorse.store import outbox
from packhorse.store.outbox import Unsent
from packhorse.system.threads import on_daemon_thread

log = logging.getLogger(__name__)

GIVE_UP_SECONDS = 86_400
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 900
_STORE_PAUSE_SECONDS = 5
_PAGE = 200


class Mailer:
    def __init__(self, head: Head, cluster_name: str) -> None:
        self._head, self._cluster_name, self._settings = head, cluster_name, head.settings
        self._next_try: dict[int, float] = {}
        """By notice, on the monotonic clock."""

    async def run(self) -> None:
        while True:
            self._head.mail_due.clear()
            try:
                await self._send_what_is_due()
                wake_at = min(self._next_try.values(), default=math.inf)
            except DBAPIError as error:
                log.warning("cannot read the mail that is due: %s", error)
                wake_at = time.monotonic() + _STORE_PAUSE_SECONDS
            with suppress(TimeoutError):
                async with asyncio.timeout(None if wake_at == math.inf else wake_at - time.monotonic()):
                    await self._head.mail_due.wait()

    async def _send_what_is_due(self) -> None:
        if self._head.settings != self._settings:  # Someone may have mended them.
            self._settings, self._next_try = self._head.settings, {}
        trouble: smtp.Undelivered | None = None
        async for mail in self._unsent():
            if self._next_try.get(mail.id, 0) > time.monotonic():
                continue
            # A server that is down is tried once in a round, however many mails wait for it.
            failure = trouble or await self._send(mail)
            if isinstance(failure, smtp.ServerTrouble):
                trouble = failure
            age = time.time() - mail.notice.time
            if failure is None:
                await self._close(mail, f"Mail sent to {mail.notice.address}")
            elif isinstance(failure, smtp.Refused) or age > GIVE_UP_SECONDS:
                await self._close(mail, f"Gave up mailing {mail.notice.address}: {failure}")
            else:  # To wait as long again as it has waited doubles the pause, and needs no count that a restart loses.
                pause = min(max(age, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
                self._next_try[mail.id] = time.monotonic() + pause

    async def _unsent(self) -> AsyncIterator[Unsent]:
        after = 0
        while page := await self._head.store.read(outbox.unsent, after, _PAGE):
            after = page[-1].id
            for mail in page:
                yield mail

    async def _send(self, mail: Unsent) -> smtp.Undelivered | None:
        notice = mail.notice
        if states := await self._head.store.read(outbox.array_states, notice.job_id):
            tally = ", ".join(f"{count:,} {state}" for state, count in sorted(states.items()))
            notice = replace(notice, text=f"{notice.text}\nJobs: {tally}")
        try:
            await asyncio.wrap_future(on_daemon_thread(partial(smtp.send, self._settings, self._cluster_name, notice)))
        except smtp.Undelivered as failure:
            log.warning("the mail about job %d was not sent: %s", notice.job_id, failure)
            return failure
        except Exception as error:  # One odd mail must not end the head.
            log.exception("cannot make the mail about job %d", notice.job_id)
            return smtp.Refused(repr(error)[:300])
        return None

    async def _close(self, mail: Unsent, remark: str) -> None:
        """Goes no further until it is stored, or a full disk would have the same mail sent again and again."""
        self._next_try.pop(mail.id, None)
        while True:
            with suppress(DBAPIError):
                return await self._head.store.write(outbox.close, mail, time.time(), remark)
            await asyncio.sleep(_STORE_PAUSE_SECONDS)

"""Keeps sorted and filtered results for as long as someone pages through them."""

import asyncio
import secrets
import time

from packhorse.model.api.results import ResultRows, RowQuery
from packhorse.model.errors import NotFound
from packhorse.store.history.results import PAGE_ROWS, View
from packhorse.store.history.selections import Selection
from packhorse.store.store import Store

_IDLE_SECONDS = 600
_MOST_FOR_A_USER = 4


class Selections:
    def __init__(self) -> None:
        self._kept: dict[tuple[str, str], tuple[Selection, asyncio.TimerHandle]] = {}
        """By user and id, the longest unused first."""

    async def page(self, store: Store, user: str, view: View, query: RowQuery) -> ResultRows:
        key = user, query.selection or secrets.token_hex(8)
        if not query.selection:
            selection = await store.sift(Selection, view, query, time.time())
        elif key in self._kept and self._kept[key][0].view == view:
            selection, timer = self._kept.pop(key)
            timer.cancel()
        else:
            raise NotFound("The head no longer has these sorted or filtered results. Ask for them again.")
        self._kept[key] = selection, asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._drop, key)
        for old in [each for each in self._kept if each[0] == user][:-_MOST_FOR_A_USER]:
            self._drop(old)
        rows = selection.rows(query.offset, query.size or PAGE_ROWS)
        end = query.offset + len(rows)
        following = RowQuery(selection=key[1], offset=end, size=query.size) if end < selection.total else None
        if not (following or query.offset):  # It fitted on one page.
            self._drop(key)
        return ResultRows(selection.columns, rows, following, selection.total)

    def _drop(self, key: tuple[str, str]) -> None:
        selection, timer = self._kept.pop(key)
        timer.cancel()
        selection.close()

"""One batch of events on its way through the scheduler. It does no I/O, so the head and the simulation share it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from msgspec import Struct

from packhorse.model.errors import PackhorseError
from packhorse.model.protocol.messages import Inquiry, Order
from packhorse.model.records import StoredJob
from packhorse.scheduler import events
from packhorse.scheduler.core import Decisions, Scheduler


class NodeLink(Protocol):
    name: str

    def order(self, orders: list[Order]) -> None: ...

    def request(self, message: Inquiry) -> None: ...

    def drop(self) -> None: ...


class Arrival(Struct):
    """An event, and the link that brought it if a node did."""

    event: events.Event
    link: NodeLink | None = None


class Batch:
    """The events that one commit covers. Call `restore` while jobs are `missing`, and then `decide`."""

    def __init__(self, scheduler: Scheduler, links: dict[str, NodeLink], arrivals: Sequence[Arrival]) -> None:
        self._scheduler, self._links, self._arrivals = scheduler, links, arrivals
        self.missing = self._unknown(job_id for arrival in arrivals for job_id in arrival.event.mentions())
        """The ended jobs to read from the store: those that the events name, and then the parents that they await."""
        self._wants_parents = True

    def restore(self, found: Sequence[StoredJob]) -> None:
        """Bring what the store has of the missing jobs back into the scheduler, for this batch."""
        for stored in found:
            if stored.job.id not in self._scheduler.cluster.jobs:  # Another job may have led to it.
                self._scheduler.restore(stored)
        if self._wants_parents:
            self.missing = self._unknown(
                parent for stored in found for parent in (*stored.job.awaited_jobs, *stored.job.awaited_arrays)
            )
        else:
            self.missing = []
        self._wants_parents = False

    def decide(self, now: events.Instant, after_each: Callable[[], None] = lambda: None) -> tuple[list[Any], Decisions]:
        """The answer to each event, and what to commit and then act on."""
        answers = []
        for arrival in self._arrivals:
            answers.append(handle(self._scheduler, self._links, arrival, now))
            after_each()
        return answers, self._scheduler.flush()

    def _unknown(self, job_ids: Iterable[int]) -> list[int]:
        return [job_id for job_id in set(job_ids) if not self._scheduler.cluster.find(job_id)]


def handle(scheduler: Scheduler, links: dict[str, NodeLink], arrival: Arrival, now: events.Instant) -> Any:
    """The scheduler's answer to one event, which may be a refusal."""
    if arrival.link and not follow_link(links, arrival.link, arrival.event):
        return None
    try:
        return scheduler.handle(arrival.event, now)
    except PackhorseError as refusal:
        return refusal


def follow_link(links: dict[str, NodeLink], link: NodeLink, event: events.Event) -> bool:
    """Keep `links` current. False if the event comes from a link that has been replaced."""
    current = links.get(link.name)
    if isinstance(event, events.NodeConnected):
        if current:
            current.drop()
        links[link.name] = link
        return True
    if current is link and isinstance(event, events.NodeDisconnected):
        del links[link.name]
    return current is link

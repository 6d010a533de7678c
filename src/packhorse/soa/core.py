"""The broker's decisions, with no I/O and no clock.

A call is in one place at a time: the queue, or the hands of one host. It leaves with one reply, and whatever is heard
of it from anywhere else is ignored. An idle host gets one batch, sized by how long calls have been taking. The client
may have two batches here for each host and holds the rest back, which bounds our memory and lets it cancel them.
"""

from collections import deque

from msgspec import Struct

from packhorse.model.text import plural
from packhorse.soa import events, messages
from packhorse.soa.events import Effect, End, Event, HangUp, Resize, Retire, Send
from packhorse.soa.messages import FULL_BYTES, Call, Outcome, Reply
from packhorse.soa.registration import Policy
from packhorse.soa.startups import Startups

BATCH_SECONDS = 0.02
MAX_BATCH = 500
GROWTH = 4
"""Neither a batch nor the job grows by more than this factor on what has been seen to work."""
ATTACH_SECONDS = 60
CAUSE_SECONDS = 10
"""How long a call that is given up waits for the head to say how its host ended."""
CLIENT_GONE = "The session's client has gone."


class _Host(Struct):
    node: str
    number: int
    calls: dict[int, Call] = {}
    shares: set[int] = set()


class _GivenUp(Struct):
    """The calls that a lost host took past MessageResendLimit."""

    host: _Host
    call_ids: list[int]
    deadline: float


class Broker:
    def __init__(self, job_id: int, policy: Policy, now: float) -> None:
        self._job_id, self._policy, self._now = job_id, policy, now
        self._effects: list[Effect] = []
        self._startups = Startups(policy.endpoint_not_found_retry_period)
        self._client: int | None = None
        self._deadline: float | None = now + ATTACH_SECONDS
        self._ended = False
        self._hosts: dict[int, _Host] = {}
        self._serving: set[int] = set()
        self._idle_since: dict[int, float] = {}
        self._queue: deque[Call] = deque()
        self._losses: dict[int, int] = {}
        self._given_up: dict[int, _GivenUp] = {}
        self._shares: dict[int, messages.Share] = {}
        self._replies: list[Reply] = []
        self._unanswered = self._backlog = self._window = 0
        self._batch_size = self._target = self._minimum = 1
        self._was_saturated = False

    def handle(self, event: Event, now: float) -> list[Effect]:
        if self._ended:
            return []
        self._now, self._effects = now, []
        match event:
            case events.Heard(peer, message) if peer in self._hosts:
                self._hear_host(peer, message)
            case events.Heard(peer, message) if peer == self._client:
                self._hear_client(message)
            case events.Heard(peer, message):
                self._meet(peer, message)
            case events.Left(peer) if peer in self._hosts:
                self._lose_host(peer)
            case events.Left(peer) if peer == self._client:
                self._lose_client()
            case events.Tick() if self._deadline is not None and now >= self._deadline:
                self._end(CLIENT_GONE, failed=True)
            case events.Tick():
                for number in [number for number, each in self._given_up.items() if now >= each.deadline]:
                    self._answer_given_up(number, "")
                self._resize()
            case events.Poll():
                self._take_poll(event)
            case events.JobEnded(reason):
                self._end(reason, failed=True)
            case events.ExclusionRefused(order, cause):
                self._end(f"The job cannot do without {order.node}. {cause} {order.reason}", failed=True)
        if not self._ended:
            self._deal()
            self._tell_client()
        return self._effects

    def _meet(self, peer: int, message: messages.ToBroker) -> None:
        if isinstance(message, messages.Hello):
            self._hosts[peer] = _Host(message.node, message.number)
        elif isinstance(message, messages.Attach) and self._client is None:
            self._client, self._deadline = peer, None
        else:
            return  # The last words of a host that we have given up.
        self._effects.append(Send(peer, messages.Welcome(self._job_id)))

    def _hear_client(self, message: messages.ToBroker) -> None:
        match message:
            case messages.Requests(calls, backlog):
                self._backlog = backlog
                self._queue += calls
                self._unanswered += len(calls)
            case messages.Share(number):
                self._shares[number] = message
            case messages.Forget(number):
                del self._shares[number]
                for peer, host in self._hosts.items():
                    if number in host.shares:
                        host.shares.remove(number)
                        self._effects.append(Send(peer, message))
            case messages.Close(failure):
                self._end(failure or "The session was closed.", failed=bool(failure))

    def _hear_host(self, peer: int, message: messages.ToBroker) -> None:
        host = self._hosts[peer]
        if isinstance(message, messages.Output):
            if self._client is not None:
                self._effects.append(Send(self._client, message))
            return
        if isinstance(message, messages.Ready):
            self._startups.came_up(host.node, host.number)
            self._serving.add(peer)
        elif isinstance(message, messages.Report):
            for reply in message.replies:
                if host.calls.pop(reply.id, None):
                    self._answer(reply)
            self._queue.extendleft(host.calls.pop(each) for each in reversed(message.unstarted) if each in host.calls)
            self._learn(message)
            if message.leaving:
                self._stop_dealing_to(peer)
            elif message.spent:
                self._stop_dealing_to(peer)
                # Resizing first keeps the scheduler from taking short lives for a crash loop.
                self._effects += [Resize(self._target), Retire(host.number, "The host has run its calls.")]
                return
        if not host.calls and peer in self._serving:
            self._idle_since.setdefault(peer, self._now)
        elif not host.calls:
            self._dismiss(peer)

    def _learn(self, report: messages.Report) -> None:
        if done := len(report.replies):
            fitting = int(BATCH_SECONDS * done / max(report.seconds, 1e-9))
            self._batch_size = max(1, min(fitting, max(self._batch_size, GROWTH * done), MAX_BATCH))
        # What comes after a pause may be quite other work.
        if report.unstarted or not (self._unanswered or self._backlog):
            self._batch_size = 1

    def _deal(self) -> None:
        if self._client is None:  # Nobody would hear the replies.
            self._unanswered -= len(self._queue)
            self._queue.clear()
        while self._queue and self._idle_since:
            peer, _ = self._idle_since.popitem()  # The latest, so that hosts that are not needed stay idle, and retire.
            host, batch = self._hosts[peer], self._next_batch()
            host.calls = {call.id: call for call in batch}
            lacking = {number for call in batch for number in call.needs} - host.shares
            host.shares |= lacking
            self._effects += (Send(peer, self._shares[number]) for number in lacking)
            self._effects.append(Send(peer, messages.Batch(batch)))

    def _next_batch(self) -> list[Call]:
        """A call that was on a lost host goes alone, so that if it is the one that kills hosts, no other is blamed."""
        queue = self._queue
        batch = [queue.popleft()]
        size, most = len(batch[0].payload), 1 if batch[0].id in self._losses else self._batch_size
        while queue and len(batch) < most and size < FULL_BYTES and queue[0].id not in self._losses:
            size += len(queue[0].payload)
            batch.append(queue.popleft())
        return batch

    def _answer(self, reply: Reply) -> None:
        self._losses.pop(reply.id, None)
        self._unanswered -= 1
        self._replies.append(reply)

    def _tell_client(self) -> None:
        replies, self._replies = self._replies, []
        window = 2 * self._batch_size * len(self._serving)
        if self._client is not None and (replies or window != self._window):
            self._window = window
            self._effects.append(Send(self._client, messages.Replies(replies, window)))

    def _lose_client(self) -> None:
        self._client, self._backlog, self._deadline = None, 0, self._now + self._policy.session_idle_timeout

    def _lose_host(self, peer: int) -> None:
        host = self._hosts[peer]
        self._dismiss(peer)
        if host.calls:  # The service did load, so the scheduler must not take this for a crash loop, and back off.
            self._effects.append(Resize(self._target))
        given_up = []
        for call in reversed(host.calls.values()):
            losses = self._losses[call.id] = self._losses.get(call.id, 0) + 1
            if losses <= self._policy.message_resend_limit:
                self._queue.appendleft(call)
            else:
                given_up.append(call.id)
        if given_up:
            self._given_up[host.number] = _GivenUp(host, given_up, self._now + CAUSE_SECONDS)

    def _answer_given_up(self, number: int, cause: str) -> None:
        given_up = self._given_up.pop(number)
        for call_id in given_up.call_ids:
            problem = (
                f"The call lost its host {plural(self._losses[call_id], 'time')}, which is past MessageResendLimit. "
                f"See `packhorse task view {self._job_id}.1.{number}` for the last, on {given_up.host.node}. {cause}"
            )
            self._answer(Reply(call_id, Outcome.LOST, problem.rstrip().encode()))

    def _stop_dealing_to(self, peer: int) -> None:
        self._serving.discard(peer)
        self._idle_since.pop(peer, None)

    def _dismiss(self, peer: int) -> None:
        self._stop_dealing_to(peer)
        del self._hosts[peer]
        self._effects.append(HangUp(peer))

    def _take_poll(self, poll: events.Poll) -> None:
        self._minimum = poll.minimum
        ended = {run.number for run in poll.ended}
        # A node that loses power closes no connection, but the head notices.
        for peer in [peer for peer, host in self._hosts.items() if host.number in ended]:
            self._lose_host(peer)
        for run in poll.ended:
            if run.number in self._given_up:
                self._answer_given_up(run.number, run.failure)
        self._effects += self._startups.review(poll, self._now)

    def _resize(self) -> None:
        """Grow while calls wait and no host does. Shrink by the hosts that have been idle for long."""
        calls = self._unanswered + self._backlog
        saturated = bool(self._queue or self._backlog) and not self._idle_since
        stale = self._now - self._policy.service_host_idle_timeout
        surplus = max(0, len(self._serving) - self._minimum)
        retiring = [peer for peer, since in self._idle_since.items() if since <= stale][:surplus]
        staying = len(self._serving) - len(retiring)
        if saturated and self._was_saturated:
            target = max(self._target, min(calls, GROWTH * max(staying, 1)))
        else:
            target = min(self._target, max(staying, 1 if retiring else calls, 1))
        self._was_saturated = saturated
        if target != self._target or retiring:  # First, or the scheduler would replace the hosts that retire.
            self._target = target
            self._effects.append(Resize(target))
        for peer in retiring:
            self._stop_dealing_to(peer)
            self._effects.append(Retire(self._hosts[peer].number))

    def _end(self, reason: str, *, failed: bool) -> None:
        self._ended = True
        if self._client is not None:
            self._effects.append(Send(self._client, messages.Ended(reason)))
        self._effects.append(End(reason, failed))

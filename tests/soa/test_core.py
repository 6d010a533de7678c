"""The broker's rules, on a simulated clock."""

import random
from collections import Counter

import pytest

from packhorse.soa import core, events, messages
from packhorse.soa.events import Attempt, End, Exclude, HangUp, Poll, Resize, Retire, Send, Warn
from packhorse.soa.messages import Call, Outcome, Reply
from packhorse.soa.registration import Policy

CLIENT = 0


class Bench:
    """A broker with a client that keeps to its window. A host's peer is its sub-task's number."""

    def __init__(self, hosts=0, **policy):
        self.now, self.broker = 0.0, core.Broker(7, Policy(**policy), 0.0)
        self.backlog, self.sent, self.window, self.made = [], set(), 0, 0
        self.held, self.dealt, self.replies, self.orders = {}, [], [], []
        self.hear(CLIENT, messages.Attach())
        for number in range(1, hosts + 1):
            self.add_host(number)

    def tell(self, event):
        for effect in self.broker.handle(event, self.now):
            match effect:
                case Send(peer, messages.Batch(calls)):
                    assert not self.held[peer]
                    self.held[peer] = [call.id for call in calls]
                    self.dealt.append(list(self.held[peer]))
                case Send(_, messages.Replies(replies, window)):
                    self.window = window
                    self.replies += replies
                    self.sent.difference_update(reply.id for reply in replies)
                case HangUp(peer):
                    del self.held[peer]
                case Send():
                    pass
                case _:
                    self.orders.append(effect)
        if self.backlog and len(self.sent) < self.window:
            self.request(0)

    def hear(self, peer, message):
        self.tell(events.Heard(peer, message))

    def request(self, count, payload=b""):
        self.backlog += [Call(self.made + offset, payload) for offset in range(count)]
        self.made += count
        room = max(0, self.window - len(self.sent))
        calls, self.backlog = self.backlog[:room], self.backlog[room:]
        self.sent.update(call.id for call in calls)
        self.hear(CLIENT, messages.Requests(calls, len(self.backlog)))

    def add_host(self, number, node="a"):
        self.held[number] = []
        self.hear(number, messages.Hello(node, number))
        self.hear(number, messages.Ready())

    def work(self, host, seconds_each=1e-6, count=None, hand_back=False, leaving=False):
        calls = self.held[host]
        done = calls[:count]
        rest = calls[len(done) :]
        self.held[host] = [] if hand_back else rest
        replies = [Reply(each, Outcome.RETURNED, str(each).encode()) for each in done]
        self.hear(host, messages.Report(replies, seconds_each * len(done), rest if hand_back else [], leaving))

    def drain(self, seconds_each=1e-6):
        while busy := [host for host, calls in self.held.items() if calls]:
            self.work(busy[0], seconds_each)

    def advance(self, seconds, poll=None):
        """Returns what the broker ordered meanwhile."""
        for _ in range(seconds):
            self.now += 1
            self.tell(events.Tick())
            if poll:
                self.tell(poll)
        orders, self.orders = self.orders, []
        return orders


def test_short_calls_go_in_growing_batches_and_long_ones_alone():
    for seconds, largest in ((1e-6, core.MAX_BATCH), (0.002, 10), (1, 1)):
        bench = Bench(hosts=1)
        bench.request(3000)
        bench.drain(seconds)
        assert (len(bench.dealt[0]), max(map(len, bench.dealt))) == (1, largest)
        assert [reply.id for reply in bench.replies] == list(range(3000))


def test_a_batch_of_large_calls_is_bounded_in_bytes():
    bench = Bench(hosts=1)
    bench.request(100, bytes(2**20))
    bench.drain()
    assert max(map(len, bench.dealt)) == 4


def test_the_client_may_send_only_what_hosts_can_soon_take():
    bench = Bench()
    bench.request(100)
    assert bench.window == 0
    bench.add_host(1)
    bench.add_host(2)
    bench.work(1, seconds_each=5)
    assert (bench.window, len(bench.backlog)) == (4, 95)


def test_batches_start_small_again_after_a_pause():
    bench = Bench(hosts=1)
    bench.request(3000)
    bench.drain()
    bench.request(100)
    assert (len(bench.held[1]), len(bench.backlog)) == (1, 98)


def test_a_call_that_kills_hosts_fails_alone_past_the_limit():
    bench, number = Bench(hosts=1, message_resend_limit=2), 1
    bench.request(100)
    while bench.held[number]:
        if 50 in bench.held[number]:
            bench.tell(events.Left(number))
            bench.add_host(number := number + 1)
        else:
            bench.work(number)
    bench.tell(Poll(nodes=["a"], ended=[Attempt("a", 3, "It used too much memory.")]))
    (lost,) = [reply for reply in bench.replies if reply.outcome is Outcome.LOST]
    assert (lost.id, len(bench.replies), number) == (50, 100, 4)
    assert b"lost its host 3 times" in lost.payload
    assert b"7.1.3" in lost.payload
    assert lost.payload.endswith(b"It used too much memory.")


def test_a_share_goes_once_to_each_host_that_needs_it_until_it_is_forgotten():
    broker, share = core.Broker(7, Policy(), 0), messages.Share(5, messages.Kind.DEFINITION, b"table")

    def sent_to_hosts(peer, message):
        effects = broker.handle(events.Heard(peer, message), 0)
        return [(each.peer, type(each.message)) for each in effects if each.peer != CLIENT]

    sent_to_hosts(CLIENT, messages.Attach())
    for host in (1, 2):
        sent_to_hosts(host, messages.Hello("a", host))
        sent_to_hosts(host, messages.Ready())
    assert sent_to_hosts(CLIENT, share) == []
    for number, expected in enumerate(([messages.Share, messages.Batch], [messages.Batch])):
        assert sent_to_hosts(CLIENT, messages.Requests([Call(number, b"", (5,))], 0)) == [
            (2, kind) for kind in expected
        ]
        sent_to_hosts(2, messages.Report([Reply(number, Outcome.RETURNED, b"")], 1))
    assert sent_to_hosts(CLIENT, messages.Forget(5)) == [(2, messages.Forget)]


def test_the_target_is_set_again_to_end_the_back_off_only_for_a_host_that_was_lost_in_a_call():
    bench = Bench(hosts=2)
    bench.request(1)
    bench.tell(events.Left(1))
    assert bench.orders == []
    bench.tell(events.Left(2))
    assert bench.orders == [Resize(1)]


def test_a_leaving_host_hands_back_for_nothing_and_finishes_its_call():
    bench = Bench(hosts=1, message_resend_limit=0)
    bench.request(20)
    while len(bench.held[1]) < 2:
        bench.work(1)
    running, *rest = bench.held[1]
    bench.held[1] = [running]
    bench.hear(1, messages.Report([], 0, rest, leaving=True))
    bench.work(1, leaving=True)
    assert 1 not in bench.held
    bench.add_host(2)
    bench.drain()
    assert [(reply.id, reply.outcome) for reply in bench.replies] == [(each, Outcome.RETURNED) for each in range(20)]


def test_a_silent_host_is_given_up_when_the_head_says_it_has_ended():
    bench = Bench(hosts=2)
    bench.request(1)
    bench.tell(Poll(nodes=["a"], ended=[Attempt("a", 2, "The node is unreachable.")]))
    bench.hear(2, messages.Report([Reply(0, Outcome.RETURNED, b"late")], 1))
    bench.work(1)
    assert bench.replies == [Reply(0, Outcome.RETURNED, b"0")]


def test_the_job_grows_with_the_backlog_and_shrinks_to_its_minimum():
    bench = Bench(hosts=1, service_host_idle_timeout=10)
    bench.request(10)
    assert bench.advance(5) == [Resize(4)]
    for number in (2, 3, 4):
        bench.add_host(number)
    assert bench.advance(5) == [Resize(10)]
    bench.drain(seconds_each=1)
    poll = Poll(nodes=["a"], minimum=2)
    assert bench.advance(9, poll) == [Resize(4)]
    resize, *retirements = bench.advance(60, poll)
    assert (resize, [type(each) for each in retirements]) == (Resize(2), [Retire, Retire])


def test_a_trickle_of_calls_keeps_only_one_host():
    bench, orders = Bench(hosts=3), []
    for _ in range(20):
        bench.request(1)
        bench.drain()
        orders += bench.advance(1)
    assert orders == [Resize(1), Retire(1), Retire(2)]


def test_a_node_whose_host_hangs_is_excluded_after_the_period():
    bench = Bench(hosts=1, endpoint_not_found_retry_period=30)
    poll = Poll(nodes=["a", "b", "preparing"], running=[Attempt("a", 1), Attempt("b", 2)])
    assert bench.advance(30, poll) == []
    assert bench.advance(100) == []  # The head is away.
    assert [order.node for order in bench.advance(1, poll)] == ["b"]


def test_a_node_whose_hosts_keep_failing_is_excluded_with_their_words():
    bench = Bench(endpoint_not_found_retry_period=30)
    bench.tell(Poll(nodes=["b"], ended=[Attempt("b", 1, "Traceback\nImportError: numpy")]))
    warning, exclusion = bench.advance(30, Poll(nodes=["b"]))
    assert (type(warning), type(exclusion), exclusion.node) == (Warn, Exclude, "b")
    assert exclusion.reason.endswith("Traceback\nImportError: numpy")
    bench.tell(events.ExclusionRefused(exclusion, "That is past ExcludedNodesLimit."))
    (end,) = bench.advance(1)
    assert end.failed
    assert "ExcludedNodesLimit" in end.reason


def test_a_node_is_not_blamed_once_a_host_has_come_up_there():
    bench = Bench(endpoint_not_found_retry_period=30)
    bench.tell(Poll(nodes=["a"], ended=[Attempt("a", 1, "It failed.")]))
    bench.advance(29, Poll(nodes=["a"]))
    bench.add_host(3)
    bench.tell(Poll(nodes=["a"], ended=[Attempt("a", 2, "It failed."), Attempt("a", 3, "A call killed it.")]))
    assert bench.advance(100, Poll(nodes=["a"])) == []


def test_a_session_ends_an_idle_time_after_its_client_has_gone_and_not_before():
    bench = Bench(hosts=1, session_idle_timeout=20)
    assert bench.advance(1000) == []
    bench.request(2)
    bench.tell(events.Left(CLIENT))
    bench.work(1)
    assert (bench.advance(19), bench.dealt) == ([], [[0]])
    assert bench.advance(5) == [End("The session's client has gone.", failed=True)]


def test_a_session_whose_client_never_comes_ends():
    broker = core.Broker(7, Policy(), 0)
    assert [type(effect) for effect in broker.handle(events.Tick(), core.ATTACH_SECONDS)] == [End]


@pytest.mark.parametrize("seed", range(40))
def test_each_request_gets_exactly_one_reply_whatever_happens_to_hosts(seed):
    rng = random.Random(seed)
    limit = rng.randrange(4)
    bench, losses, number = Bench(message_resend_limit=limit, service_host_idle_timeout=2), Counter(), 0
    for _ in range(400):
        host, dice = rng.choice([*bench.held, None]), rng.random()
        if dice < 0.15:
            bench.request(rng.choice([1, 5, 100]))
        elif dice < 0.25:
            for order in bench.advance(1):
                if isinstance(order, Retire):
                    bench.work(order.number, leaving=True)
        elif host is None:
            bench.add_host(number := number + 1, rng.choice("ab"))
        elif dice < 0.33:
            losses.update(calls := bench.held[host])
            bench.tell(rng.choice([events.Left(host), Poll(nodes=[], ended=[Attempt("a", host)])]))
            bench.hear(host, messages.Report([Reply(each, Outcome.RETURNED, b"late") for each in calls[:2]], 0, calls))
        else:
            bench.work(host, rng.choice([1e-6, 1e-6, 1]), rng.choice([0, 1, None]), rng.random() < 0.2, dice > 0.96)
        held = [call for calls in bench.held.values() for call in calls]
        assert len(held) == len(set(held))
    bench.add_host(number + 1)
    bench.tell(Poll(nodes=[], ended=[Attempt("a", each) for each in range(1, number, 2) if each not in bench.held]))
    bench.now += core.CAUSE_SECONDS
    bench.tell(events.Tick())
    bench.drain()
    assert sorted(reply.id for reply in bench.replies) == list(range(bench.made))
    for reply in bench.replies:
        assert (reply.outcome is Outcome.LOST) == (losses[reply.id] > limit)
        assert reply.outcome is Outcome.LOST or reply.payload == str(reply.id).encode()

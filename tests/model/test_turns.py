"""Who rests after spending the head's time, and for how long."""

import asyncio
from types import SimpleNamespace

import pytest

from packhorse.system import turns


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)

    async def sleep(seconds):
        clock.now += seconds

    monkeypatch.setattr(turns, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(turns, "asyncio", SimpleNamespace(sleep=sleep, Lock=asyncio.Lock))
    return clock


def rest_of(budget, clock):
    began = clock.now
    asyncio.run(budget.rest())
    return clock.now - began


@pytest.mark.parametrize(("spent", "rest"), [(1, 0), (3, 8), (100, 20)])
def test_only_the_user_who_has_overspent_rests(clock, spent, rest):
    budgets = turns.Budgets()
    bob, ann = budgets.for_request_of("bob"), budgets.for_request_of("ann")
    ann.charge(spent)
    assert (rest_of(bob, clock), rest_of(ann, clock)) == (0, rest)


def test_a_user_who_has_been_alone_for_some_seconds_never_rests(clock):
    budgets = turns.Budgets()
    budgets.for_request_of("bob")
    clock.now += 6
    for _ in range(2):
        (ann := budgets.for_request_of("ann")).charge(100)
        assert rest_of(ann, clock) == 0

"""What `sacct` asks of the store."""

import re

import pytest

from packhorse.model import api
from packhorse.model.api.accounts import AccountRequest, AccountSearch
from packhorse.model.spec.specs import TaskSpec
from packhorse.scheduler import events
from packhorse.store.history import accounts
from tests.support.world import USER, World

EVERY = api.JobFilter()


def history():
    """An old job, a recent one, a running one that was requeued, and an array that waits."""
    world = World(cores=1, heartbeat_interval=1800)
    world.submit("true", name="Old")
    world.advance(7200)
    world.submit("exit 3", user="bob", project="Wing")
    world.do(events.RequeueJob, world.submit("sleep 9999"))
    world.ask(events.CreateJob(USER, api.NewJob(tasks=[TaskSpec("true")], array=api.Array(indices=[1, 2, 3]))))
    world.advance(10)
    return world, world.now + world.wall_offset


def ask(world, now, **wanted):
    ids = world.read(accounts.search, AccountSearch(**wanted), EVERY, None)
    return world.read(accounts.accounts, AccountRequest(ids=ids), EVERY, None, now)


def test_jobs_are_found_by_id_and_by_period(each_database):
    world, now = history()

    def found(**wanted):
        return [account.job.id for account in ask(world, now, **wanted)]

    assert (found()[:3], found(since=now - 3600)[:2], found(until=now - 3600)) == ([1, 2, 3], [2, 3], [1])
    assert (found(users=("bob",)), found(projects=("WING",)), found(names=("old",))) == ([2], [2], [1])
    assert (found(ids=[1, 99]), found(ids=[5]), found(ids=[6])) == ([1], [6], found()[3:])
    (requeued,) = ask(world, now, ids=[3])
    assert [(step.life, step.state) for step in requeued.steps] == [(0, "Queued"), (1, "Running")]
    assert requeued.lives[-1].core_seconds == pytest.approx(10, abs=0.2)


@pytest.mark.parametrize(
    "wanted", [{"ids": [1, 3, 4, 6]}, {"since": 1}, {"since": 1, "until": 2**40, "users": (USER,), "names": ("old",)}]
)
def test_no_query_reads_a_table_that_grows_with_the_history(wanted):
    (world, now), statements = history(), []
    driver = world.store.connection.driver_connection
    driver.set_trace_callback(statements.append)
    try:
        ask(world, now, **wanted)
    finally:
        driver.set_trace_callback(None)
    queries = [each for each in statements if each.startswith("SELECT")]
    plan = [step for query in queries for *_, step in driver.execute(f"EXPLAIN QUERY PLAN {query}")]
    assert any("SEARCH jobs" in step for step in plan)
    assert [step for step in plan if re.match(r"SCAN [a-z]", step)] == []
    assert "since" not in wanted or any("jobs_by_state (state=? AND end_time>?)" in step for step in plan)

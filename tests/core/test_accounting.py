"""Reports agree with what the simulated machines really did."""

from collections import Counter
from datetime import UTC, datetime

import pytest

from packhorse.model.api.reports import Grouping, ReportQuery
from packhorse.model.errors import InvalidRequest
from packhorse.model.records import HOUR
from packhorse.model.spec.specs import TaskSpec
from packhorse.model.spec.values import Resources
from packhorse.scheduler import events
from packhorse.store import writes
from packhorse.store.history import reports
from tests.support.world import World

QUIET = {"heartbeat_interval": 1800}

pytestmark = pytest.mark.usefixtures("each_database")


def report(world, *by, since=None, until=None):
    """The period is in hours from the world's beginning, which is on a whole hour."""
    since, until = (at and datetime.fromtimestamp(world.wall_offset + at * HOUR, UTC) for at in (since, until))
    query = ReportQuery(by=list(map(Grouping, by)), since=since, until=until)
    return world.read(reports.report, query, world.now + world.wall_offset)


def hours(value):
    return pytest.approx(value, abs=0.002)


@pytest.mark.parametrize("seed", range(3))
def test_totals_equal_what_ran_across_a_restart_and_outlive_the_purge(seed):
    world, accounts = World(nodes=0, seed=seed, **QUIET), {}
    for name in ("n1", "n2"):
        world.add_node(name, cores=4, gpus=2)
    choose = world.random.choice
    for _ in range(12):
        user, project, cores = choose(["ann", "bob"]), choose(["Wing", "Hull"]), choose([1, 2])
        command = f"sleep {world.random.randrange(600, 20_000)}"
        task = TaskSpec(command, resources=Resources(min=cores, max=cores), single_node=True, gpus=choose([0, 1]))
        accounts[world.submit(task, user=user, project=project)] = user, project

    def check():
        cores, gpus = Counter(), Counter()
        for run in world.launches:
            key, spent = (*accounts[run.job_id], run.node), ((run.end_time or world.now) - run.time) / HOUR
            cores[key] += spent * len(run.order.cores)
            gpus[key] += spent * len(run.order.gpus)
        rows = report(world, "user", "project", "node").rows
        found = {(row.user, row.project, row.node): (row.core_hours, row.gpu_hours) for row in rows}
        assert found == {key: (hours(cores[key]), hours(gpus[key])) for key in cores}

    world.advance(2.5 * HOUR)
    check()
    world.kill_head()
    world.advance(1)
    world.start_head()
    world.advance(HOUR)
    check()
    world.advance(48 * HOUR)
    world.ask(events.PurgeJobs(list(accounts)))
    while world.read(writes.purge_some):
        pass
    check()
    assert report(world).total.jobs_ended == 12


@pytest.mark.parametrize("elapsed", [9, 11], ids=["running", "ended"])
def test_a_period_takes_its_share_of_a_long_run_in_whole_hours(elapsed):
    world = World(**QUIET)
    world.submit(f"sleep {10 * HOUR}")
    world.advance(elapsed * HOUR)
    assert report(world, since=2.5, until=5.1).total.core_hours == hours(3)
    parts = report(world, until=2.5), report(world, since=2.5, until=5.5), report(world, since=5.5)
    assert sum(part.total.core_hours for part in parts) == hours(min(elapsed, 10))
    with pytest.raises(InvalidRequest, match="in the same hour"):
        report(world, since=2.1, until=2.9)
    assert report(world, until=3).total.core_hours == hours(3)
    assert report(world, since=3).total.core_hours == hours(min(elapsed, 10) - 3)
    assert report(world, "user", since=12).rows == []
    with pytest.raises(InvalidRequest, match="must begin before"):
        report(world, since=2, until=1)


def test_waits_and_failures_are_counted():
    world = World(cores=1, **QUIET)
    world.submit("sleep 100")
    world.submit("exit 1", user="bob", retries=2)
    world.advance(200)
    ann, bob = report(world, "user").rows
    assert (ann.mean_wait_seconds, ann.jobs_failed) == (pytest.approx(0, abs=1), 0)
    assert (bob.mean_wait_seconds, bob.jobs_started, bob.jobs_failed) == (pytest.approx(100, abs=1), 1, 1)
    assert bob.runs_failed == 3


def test_a_change_of_project_divides_the_use():
    world = World(**QUIET)
    job = world.submit(f"sleep {3 * HOUR}", project="Wing")
    world.advance(HOUR)
    world.modify(job, project="Hull")
    world.advance(3 * HOUR)
    assert {row.project: row.core_hours for row in report(world, "project").rows} == {
        "Wing": hours(1),
        "Hull": hours(2),
    }

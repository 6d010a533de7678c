"""What earlier releases stored still opens. The files in `released` were written by those releases."""

import sqlite3
from contextlib import closing
from pathlib import Path

from packhorse.model import api
from packhorse.node.posix import spool
from packhorse.store import queries, recovery
from packhorse.store.database import open_database
from tests.support.world import World

RELEASED = Path(__file__).with_name("released")


def test_a_database_of_revision_0001_opens_whole_and_its_jobs_run_on(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as old:
        old.executescript((RELEASED / "0001.sql").read_text())
    world = World(0)
    world.kill_head()
    world.store = open_database(tmp_path / "db", set_up=True).connect()
    jobs = world.read(queries.jobs, api.JobFilter())
    assert [(job.spec.name, job.state) for job in jobs] == [
        ("queued", "Queued"),
        ("running", "Running"),
        ("ended", "Failed"),
    ]
    assert [(run.input, run.exit_code) for run in world.subtasks(1)] == [("a", 0), ("b", 1), ("c", 0)]
    snapshot = world.read(recovery.load_snapshot)
    assert (snapshot.cluster.settings.grace_period, snapshot.jobs[0].steps[0].result.exit_code) == (7, 0)

    next(world._epochs)  # The stored leases are of the first.
    world.start_head()
    for name in ("n1", "n2"):
        world.add_node(name, 2)
    world.advance(101)
    assert [world.job(job).state for job in (2, 3)] == ["Finished"] * 2


def test_a_spool_of_version_1_is_read():
    with (RELEASED / "spool-1").open("rb") as file:
        assignment, contents = spool.assignment(file.fileno()), spool.contents(file.fileno())
    assert (assignment.order.task.command, assignment.host.cpus) == ("exit 1 if 2", [0])
    assert (contents.results[0].exit_code, contents.results[0].stdout.excerpt, contents.running) == (3, b"hi", 2)

"""No request makes one batch of all the jobs in a long queue."""

import pytest

from packhorse.model.errors import LimitReached
from packhorse.scheduler import events
from packhorse.scheduler.placement import cycle
from tests.support.world import World


def test_a_long_queue_follows_a_new_setting_over_several_batches(monkeypatch):
    monkeypatch.setattr("packhorse.scheduler.cluster.OUTDATED_AT_ONCE", 2)
    monkeypatch.setattr("packhorse.scheduler.placement.cycle.PASS_BUDGET", 2)
    world = World(cores=1)
    jobs = [world.submit("sleep 99", user=f"u{number}") for number in range(12)][1:]
    world.ask(events.SetParameters({"FairShare": "true"}))
    queue = world.scheduler.cluster.queue
    assert len({queue.class_of(job) for job in jobs}) < len(jobs)
    world.advance(0.05)
    assert len({queue.class_of(job) for job in jobs}) == len(jobs)


def test_what_one_batch_leaves_to_the_next_does_not_pile_up(monkeypatch):
    monkeypatch.setattr("packhorse.scheduler.cluster.OUTDATED_AT_ONCE", 2)
    monkeypatch.setattr(cycle, "PASS_BUDGET", 2)
    world, visited, one_pass = World(0), [], cycle._pass
    for _ in range(40):
        world.submit("true")
    monkeypatch.setattr(
        cycle, "_pass", lambda at, budget: visited.append(len(at.agenda.touched)) or one_pass(at, budget)
    )
    world.ask(events.SetParameters({"FairShare": "true"}))
    world.advance(1)
    assert len(visited) > 10 and max(visited) <= 4


def test_a_job_is_not_moved_past_more_jobs_than_one_batch_can_write(monkeypatch):
    monkeypatch.setattr("packhorse.scheduler.handlers.job_controls.MAX_PASSED", 2)
    world = World(0)
    jobs = [world.submit("true") for _ in range(4)]
    with pytest.raises(LimitReached, match="Raise its priority"):
        world.do(events.MoveJobUp, jobs[3])
    world.do(events.MoveJobUp, jobs[2])

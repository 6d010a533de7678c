"""A grid in the scheduler and the store."""

import pytest

import packhorse
from packhorse import TaskSpec, WrongState
from packhorse.model.spec.checks import checked_task
from packhorse.scheduler import events
from packhorse.store import queries, schema
from tests.support.world import USER, World


def states(world, job):
    return [run.state for run in world.subtasks(job)]


def retry(world, job, *spans):
    world.ask(events.RequeueJob(job, USER, only={1: list(spans)}))


def test_a_grid_outlasts_a_restart_of_the_head(monkeypatch):
    monkeypatch.setattr(schema, "INPUTS_PER_ROW", 3)
    world = World(cores=1)
    table = [{"a": "x", "b": "007"}, {"a": "y", "b": "1e-3"}]
    spec = TaskSpec("sleep 10", grid=packhorse.grid(table, {"seed": range(1, 3), "c": ["p"]}))
    job = world.submit(spec)
    world.advance(15)
    world.kill_head()
    world.start_head()
    world.advance(100)
    points = [row | {"seed": seed, "c": "p"} for row in table for seed in "12"]
    assert [(run.parameters, run.state) for run in world.subtasks(job)] == [(each, "Finished") for each in points]
    assert world.read(queries.whole_task, job, 1).spec == checked_task(spec)


def test_a_retry_of_some_runs_leaves_the_others_as_they_ended():
    world = World(cores=1)
    job = world.submit(TaskSpec("exit 1", grid=packhorse.grid({"n": range(4)})))
    world.advance(5)
    before = [run.attempt for run in world.subtasks(job)]
    retry(world, job, (2, 3))
    world.advance(5)
    assert [run.attempt == old for run, old in zip(world.subtasks(job), before, strict=True)] == [1, 0, 0, 1]
    assert (states(world, job), world.job(job).counts.failed) == (["Failed"] * 4, 4)
    with pytest.raises(WrongState, match="nothing to run again"):
        retry(world, job, (9, 9))


def test_a_retry_of_some_runs_does_not_start_others_that_never_began():
    world = World(cores=1)
    job = world.submit(TaskSpec("sleep 10", grid=packhorse.grid({"n": range(4)})))
    world.advance(15)
    world.cancel(job)
    world.advance(30)
    with pytest.raises(WrongState, match="2 other runs that never began"):
        retry(world, job, (2, 2))
    retry(world, job, (3, 4))
    world.advance(60)
    assert states(world, job) == ["Finished", "Failed", "Finished", "Finished"]
    assert world.job(job).state != "Finished"

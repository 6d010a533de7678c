"""A job with very many tasks or runs is stopped over several commits, to the same effect as in one."""

import pytest

from packhorse.model import api
from packhorse.model.errors import WrongState
from packhorse.model.spec.specs import TaskSpec
from packhorse.model.spec.states import JobState
from packhorse.model.spec.values import Sweep
from packhorse.scheduler import events
from packhorse.scheduler.execution import lifecycle
from tests.core.test_simulation import SEEDS, chaos
from tests.support.world import USER, World


def stopped(state, how, *, crash_after=None):
    """What becomes of a job with runs, waiting tasks and dependents, and how many tasks the first commit changed."""
    world = World(nodes=2, cores=3)
    tasks = [TaskSpec("sleep 5", name="a"), TaskSpec("sleep 5", sweep=Sweep(1, 9)), TaskSpec("true", name="b")]
    job = world.submit(TaskSpec("true", depends_on=("b",)), *tasks, *["true"] * 8, fail_dependent_tasks=True)
    before = world.tasks(job)
    world.ask(events.StopJob(job, USER, state, how))
    changed = sum(old.state is not new.state for old, new in zip(before, world.tasks(job), strict=True))
    if crash_after is not None:
        world.advance(crash_after)
        world.kill_head()
        world.start_head()
    world.advance(20)
    outcome = [(task.state, task.counts, task.error_message) for task in world.tasks(job)]
    return (world.job(job).state, outcome, len(world.launched(job))), changed


@pytest.mark.parametrize("crash_after", [None, 0, 0.005])
@pytest.mark.parametrize("how", [api.JobStop(), api.JobStop(graceful=True)], ids=["at once", "graceful"])
@pytest.mark.parametrize("state", [JobState.CANCELED, JobState.FINISHED])
def test_a_stop_in_pieces_ends_as_one_in_a_single_commit_does(monkeypatch, state, how, crash_after):
    whole, changed = stopped(state, how)
    assert changed > 2
    monkeypatch.setattr(lifecycle, "STOPS_AT_ONCE", 2)
    assert stopped(state, how, crash_after=crash_after) == (whole, 2)


def test_a_job_that_is_half_stopped_is_not_requeued(monkeypatch):
    monkeypatch.setattr(lifecycle, "STOPS_AT_ONCE", 2)
    world = World()
    job = world.submit(*["sleep 9"] * 9)
    world.ask(events.StopJob(job, USER, JobState.CANCELED, api.JobStop()))
    with pytest.raises(WrongState, match="still being stopped"):
        world.do(events.RequeueJob, job)


@pytest.mark.parametrize("seed", range(SEEDS // 4))
def test_every_job_ends_when_each_stop_takes_many_commits(monkeypatch, seed):
    monkeypatch.setattr(lifecycle, "STOPS_AT_ONCE", 1)
    chaos(seed)

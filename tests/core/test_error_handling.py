"""HPC Pack's defaults for faults and cancels, by their effects on a cluster with no parameter set."""

import pytest

from packhorse import Sweep, TaskSpec, TaskState, TaskType
from packhorse.model.api import TaskAction
from packhorse.scheduler import events, state
from tests.support.work import IMMEDIATE, wide
from tests.support.world import World


def lose_the_run(world):
    world.nodes["n1"].reboot()
    world.nodes["n1"].start_manager()
    world.advance(1)


@pytest.mark.parametrize(
    ("lifted", "limit"), [("job_retry_count", "TaskRetryCount"), ("task_retry_count", "JobRetryCount")]
)
def test_a_task_and_a_job_are_each_retried_three_times(lifted, limit):
    world = World(**{lifted: 99})
    job = world.submit("sleep 99")
    for _ in range(6):
        lose_the_run(world)
    assert (world.job(job).state, len(world.launches)) == ("Failed", 4)
    assert f"{limit} is used up" in world.job(job).error_message + world.subtasks(job)[0].error_message


@pytest.mark.parametrize("preempt_tasks", [True, False])
def test_a_preempted_job_with_fail_on_task_failure_is_not_retried(preempt_tasks):
    world = World(cores=1, preempt_tasks=preempt_tasks, **IMMEDIATE)
    job = world.submit("sleep 99", fail_on_task_failure=True)
    wide(world, 1, 1, priority=3000)
    world.advance(5)
    assert (world.job(job).state, len(world.launched(job))) == ("Failed", 1)
    assert "FailOnTaskFailure is not retried" in world.subtasks(job)[0].error_message


@pytest.mark.parametrize(("force", "seconds"), [(False, 15), (True, 0)])
def test_the_subtasks_of_a_canceled_task_have_15_seconds_unless_it_is_forced(force, seconds):
    world = World()
    job = world.submit(TaskSpec("sleep 99 ignore", sweep=Sweep(1, 2)))
    world.do(events.StopTask, job, 1, TaskState.CANCELED, TaskAction(force=force))
    world.advance(20)
    assert [round(launch.end_time) for launch in world.launches] == [seconds] * 2


def test_a_service_ends_when_it_has_had_the_most_subtasks_that_a_task_can(monkeypatch):
    monkeypatch.setattr(state, "MAX_SUBTASKS", 5)
    world = World()
    job = world.submit(TaskSpec("sleep 20", type=TaskType.SERVICE))
    world.advance(200)
    assert (world.job(job).state, [launch.number for launch in world.launches]) == ("Finished", [1, 2, 3, 4, 5])

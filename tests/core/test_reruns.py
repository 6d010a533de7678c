"""A task that runs again takes with it whatever depends on it."""

import pytest

from packhorse import Resources, Sweep, TaskSpec
from packhorse.model import api
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.states import TaskState
from packhorse.scheduler import events
from tests.support.world import World

WHOLE = api.TaskAction()
KEEP_RUNNING = TaskSpec("sleep 9999", name="other")


def solve(**fields):
    """Its third part fails until `mend` is called."""
    return TaskSpec("sleep 1 exit 1 if 3", name="solve", sweep=Sweep(1, 4), **fields)


def after(name, dependency, command="true", **fields):
    return TaskSpec(command, name=name, depends_on=(dependency,), **fields)


def mend(world, job):
    world.do(events.ModifyTask, job, 1, api.TaskChange(spec={"command": "sleep 1"}))


def states(world, job):
    return [task.state for task in world.tasks(job)]


def started_since(world, time):
    return [launch.name for launch in world.launches if launch.time >= time and launch.name != "other"]


ROADS = {
    "job": lambda world, job: world.do(events.RequeueJob, job),
    "task": lambda world, job: world.do(events.RequeueTask, job, 1, WHOLE),
    "sub-task": lambda world, job: world.do(events.RequeueTask, job, 1, api.TaskAction(subtask=3)),
}


@pytest.mark.parametrize("road", ROADS)
@pytest.mark.parametrize("wait_for_success", [False, True])
def test_dependents_run_again_in_order_and_nothing_else_does(road, wait_for_success):
    world = World(cores=5)
    merge, plot = after("merge", "solve", sweep=Sweep(1, 2)), after("plot", "merge")
    job = world.submit(solve(), plot, merge, TaskSpec("true"), KEEP_RUNNING, fail_dependent_tasks=wait_for_success)
    world.advance(3)
    assert states(world, job)[:3] == ["Failed", *["Failed" if wait_for_success else "Finished"] * 2]
    mend(world, job)
    began = world.now
    ROADS[road](world, job)
    assert states(world, job)[1:3] == ["Queued", "Queued"]
    world.kill_head()
    world.start_head()
    world.advance(5)
    assert started_since(world, began) == ["solve", "merge", "merge", "plot"]
    assert states(world, job)[:4] == ["Finished"] * 4


@pytest.mark.parametrize("road", ROADS)
def test_a_dependent_that_ends_well_just_as_it_is_stopped_still_runs_again(road):
    world = World(cores=5)
    job = world.submit(solve(), after("merge", "solve", "sleep 5"), KEEP_RUNNING, fail_dependent_tasks=False)
    world.advance(2)
    mend(world, job)
    world.nodes["n1"].kill_manager()
    world.advance(5)
    began = world.now
    ROADS[road](world, job)
    world.kill_head()
    world.start_head()
    world.nodes["n1"].start_manager()
    world.advance(10)
    assert (started_since(world, began), states(world, job)[1]) == (["solve", "merge"], "Finished")


def test_a_dependent_that_is_not_rerunnable_fails_until_its_owner_allows_a_rerun():
    world = World(cores=4)
    job = world.submit(solve(), after("mail", "solve", rerunnable=False), fail_dependent_tasks=False)
    world.advance(3)
    mend(world, job)
    world.do(events.RequeueJob, job)
    world.advance(3)
    assert (world.job(job).state, states(world, job)) == ("Failed", ["Finished", "Failed"])
    (run,) = world.subtasks(job, 2)
    assert (run.state, run.exit_code) == ("Failed", 0) and "out of date" in run.error_message
    world.do(events.ModifyTask, job, 2, api.TaskChange(spec={"rerunnable": True}))
    world.do(events.RequeueJob, job)
    assert world.job(job).state == "Finished"


def test_a_canceled_dependent_stays_canceled_and_those_beyond_it_wait_for_the_rerun():
    world = World(cores=4)
    job = world.submit(solve(), after("check", "solve"), after("merge", "check"), fail_dependent_tasks=False)
    world.do(events.StopTask, job, 2, TaskState.CANCELED, WHOLE)
    world.advance(3)
    mend(world, job)
    world.do(events.RequeueJob, job)
    assert states(world, job) == ["Running", "Canceled", "Queued"]
    world.advance(3)
    assert states(world, job) == ["Finished", "Canceled", "Finished"]


def test_a_dependent_that_was_canceled_halfway_keeps_none_of_its_old_parts():
    world = World(cores=5)
    merge = after("merge", "solve", "sleep 9 if 2", sweep=Sweep(1, 2))
    job = world.submit(solve(), merge, KEEP_RUNNING, fail_dependent_tasks=False)
    world.advance(3)
    world.do(events.StopTask, job, 2, TaskState.CANCELED, WHOLE)
    mend(world, job)
    ROADS["task"](world, job)
    world.advance(3)
    assert (states(world, job)[1], world.tasks(job)[1].counts.finished) == ("Canceled", 0)
    began = world.now
    world.do(events.RequeueTask, job, 2, WHOLE)
    assert started_since(world, began) == ["merge", "merge"]


def test_a_requeue_is_refused_if_a_finished_dependent_could_not_run_again():
    world = World(nodes=2, cores=4)
    merge = after("merge", "solve", resources=Resources(5, 5))
    job = world.submit(solve(), merge, KEEP_RUNNING, fail_dependent_tasks=False)
    world.advance(3)
    world.nodes["n2"].kill_manager()
    world.ask(events.RemoveNode("n2"))
    world.advance(3)
    with pytest.raises(InvalidRequest, match="needs 5 cores"):
        ROADS["task"](world, job)
    assert states(world, job)[:2] == ["Failed", "Finished"]

"""The scheduler's side of changing a task. The world checks its invariants after every event."""

import pytest

from packhorse import InvalidRequest, JobState, Resources, TaskSpec, TaskType, WrongState
from packhorse.model.api import TaskChange
from packhorse.model.templates.template import Item, Template
from packhorse.scheduler import events
from tests.support.world import World


def change(world, job, task, **fields):
    return world.do(events.ModifyTask, job, task, TaskChange(spec=fields))


def test_a_configuring_task_can_become_anything_and_stays_so_after_a_restart():
    world = World()
    job = world.submit(TaskSpec("true", depends_on=("none",), required_nodes=("none",)), TaskSpec("true"), submit=False)
    change(world, job, 1, depends_on=["first"], required_nodes=[], sweep={"start": 1, "end": 3})
    change(world, job, 2, name="first", command="sleep 5")
    world.do(events.SubmitJob, job)
    world.advance(1)
    assert (world.job(job).counts.running, world.job(job).counts.queued) == (1, 3)
    world.kill_head()
    world.start_head()
    world.advance(60)
    assert (world.job(job).state, world.job(job).counts.finished) == (JobState.FINISHED, 4)


def test_a_change_of_type_keeps_to_the_company_that_a_job_allows():
    world = World()
    job = world.submit(TaskSpec("true", type=TaskType.NODE_PREP), TaskSpec("true"), submit=False)
    with pytest.raises(InvalidRequest, match="only one NodePrep"):
        change(world, job, 2, type="NodePrep")
    change(world, job, 1, type="Basic")
    change(world, job, 2, type="NodePrep")
    world.do(events.SubmitJob, job)
    world.advance(5)
    assert [task.state for task in world.tasks(job)] == ["Finished", "Finished"]


def test_a_waiting_task_can_change_and_one_that_runs_or_has_finished_cannot():
    world = World(cores=1)
    job = world.submit(TaskSpec("sleep 5"), TaskSpec("exit 1"), TaskSpec("true", type=TaskType.NODE_RELEASE))
    for task, fields in ((1, {"command": "true"}), (2, {"name": "other"}), (3, {"command": "false"})):
        with pytest.raises(WrongState):
            change(world, job, task, **fields)
    with pytest.raises(InvalidRequest, match="2 cores"):
        change(world, job, 2, resources=Resources(2, 2))
    change(world, job, 2, command="true")
    world.advance(10)
    assert world.job(job).state is JobState.FINISHED
    with pytest.raises(WrongState):
        change(world, job, 2, command="false")


def test_a_template_binds_a_changed_task():
    world = World(cores=1)
    world.ask(events.PutTemplate(Template(name="Shared", items={"IsExclusive": Item(allowed=("False",))})))
    job = world.submit(TaskSpec("sleep 5"), TaskSpec("true"), template="Shared")
    with pytest.raises(InvalidRequest, match="IsExclusive"):
        change(world, job, 2, exclusive=True)
    assert not world.tasks(job)[1].spec.exclusive

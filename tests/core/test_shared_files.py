"""Who empties an output file that several runs name, and when a start is too old to obey."""

from datetime import UTC, datetime

import pytest

from packhorse import JobSpec, Sweep, TaskSpec
from packhorse.model import api
from packhorse.model.protocol.messages import Orders, Start
from packhorse.model.spec.output_files import Sharing
from packhorse.model.spec.states import JobState, Syntax
from packhorse.node import core
from packhorse.scheduler import events
from tests.support.world import USER, World

ALONE, FIRST, LATER = Sharing


def roles(world):
    return [launch.order.sharing[0] for launch in world.launches]


def test_the_first_run_of_a_sweep_empties_the_file_before_any_other_starts_and_a_retry_adds_to_it():
    world = World(nodes=3)
    job = world.submit(TaskSpec("sleep 5; exit 1 if 4", sweep=Sweep(1, 6), stdout="all", stderr="{}.err"))
    world.advance(10)
    first, *others = world.launches
    assert roles(world) == [FIRST, *[LATER] * 5] and {each.order.sharing[1] for each in world.launches} == {ALONE}
    assert all(first.time < other.time < first.time + 1 for other in others)
    world.do(events.RequeueJob, job)
    world.advance(10)
    assert roles(world)[6:] == [LATER]


def test_a_restart_of_the_head_has_nobody_empty_the_file_again():
    world = World(nodes=1, cores=2)
    world.submit(TaskSpec("sleep 50", sweep=Sweep(1, 6), stdout="all"))
    world.advance(1)
    world.kill_head()
    world.start_head()
    world.add_node("more", 2)
    world.advance(200)
    assert roles(world) == [FIRST, *[LATER] * 5]


@pytest.mark.parametrize(
    ("path", "shared"),
    [("o", True), ("o^*", True), ("%CCP_JOBID%", True), ("o*", False), ("%ccp_taskinstanceid%", False), ("NUL", False)],
)
def test_a_path_is_shared_unless_it_differs_by_subtask(path, shared):
    world = World()
    world.submit(TaskSpec("sleep 1", sweep=Sweep(1, 2), stdout=path, syntax=Syntax.HPC_PACK))
    world.advance(5)
    assert roles(world) == ([FIRST, LATER] if shared else [ALONE, ALONE])


def test_tasks_share_a_file_unless_one_comes_after_the_other():
    world = World()
    both = [TaskSpec("sleep 1", name="a", stdout="o") for _ in range(2)]
    world.submit(*both, TaskSpec("sleep 1", stdout="o", depends_on=("a",)))
    world.advance(5)
    assert roles(world) == [FIRST, LATER, ALONE]


@pytest.mark.parametrize(("path", "expected"), [("o-%A", [FIRST, LATER, LATER]), ("o-%3a", [ALONE] * 3)])
def test_the_elements_of_an_array_share_a_file_that_names_none_of_them(path, expected):
    world, task = World(), TaskSpec(["sleep", "1"], stdout=path, syntax=Syntax.SLURM)
    world.ask(events.CreateJob(USER, api.NewJob(spec=JobSpec(), tasks=[task], array=api.Array(indices=[1, 2, 3]))))
    world.advance(5)
    assert roles(world) == expected


def test_a_restarted_head_keeps_the_output_of_elements_that_have_ended():
    world, task = World(nodes=1, cores=1), TaskSpec(["sleep", "10"], stdout="o", syntax=Syntax.SLURM)
    world.ask(events.CreateJob(USER, api.NewJob(spec=JobSpec(), tasks=[task], array=api.Array(indices=[1, 2]))))
    world.advance(1)
    world.modify(2, hold_until=datetime.fromtimestamp(world.wall_offset + 100, UTC))
    world.advance(20)
    world.kill_head()
    world.start_head()
    world.advance(200)
    assert roles(world) == [FIRST, LATER]


def submit_array(world, task, count):
    world.ask(events.CreateJob(USER, api.NewJob(tasks=[task], array=api.Array(indices=list(range(count))))))


def cancel(world, job):
    world.ask(events.StopJob(job, USER, JobState.CANCELED, api.JobStop()))


@pytest.mark.parametrize("restart", [False, True])
def test_an_array_empties_its_file_although_an_element_was_canceled_before_any_began(restart):
    world = World(nodes=0)
    submit_array(world, TaskSpec(["sleep", "1"], stdout="o", syntax=Syntax.SLURM), 3)
    cancel(world, 1)
    if restart:
        world.kill_head()
        world.start_head()
    world.add_node("late", 2)
    world.advance(60)
    world.do(events.RequeueJob, 1)
    world.advance(60)
    assert roles(world) == [FIRST, LATER, LATER]


def test_an_element_that_is_requeued_from_an_array_that_never_ran_empties_the_file():
    world = World(nodes=0)
    submit_array(world, TaskSpec(["sleep", "1"], stdout="o", syntax=Syntax.SLURM), 2)
    cancel(world, 1)
    cancel(world, 2)
    world.add_node("late", 2)
    world.do(events.RequeueJob, 2)
    world.advance(60)
    assert roles(world) == [FIRST]


def test_an_element_that_runs_through_a_restart_keeps_its_output_from_the_next():
    world = World(nodes=1, cores=1)
    submit_array(world, TaskSpec(["sleep", "50"], stdout="o", syntax=Syntax.SLURM), 2)
    world.advance(1)
    world.kill_head()
    world.start_head()
    world.advance(200)
    assert roles(world) == [FIRST, LATER]


def test_elements_share_one_file_while_the_subtasks_of_each_share_another():
    world = World(nodes=1, cores=1)
    submit_array(world, TaskSpec(["sleep", "1"], sweep=Sweep(1, 2), stdout="o-%a", stderr="e", syntax=Syntax.SLURM), 2)
    world.advance(20)
    assert [each.order.sharing for each in world.launches] == [
        (FIRST, FIRST),
        (LATER, LATER),
        (FIRST, LATER),
        (LATER, LATER),
    ]


def test_a_run_after_a_loss_is_told_of_it():
    world = World(nodes=2, cores=1)
    world.submit(TaskSpec("sleep 500", stdout="o"))
    world.advance(1)
    world.nodes[world.launches[0].node].kill_manager()
    world.advance(200)
    assert [launch.order.follows_loss for launch in world.launches] == [False, True]


def test_a_start_that_waited_out_a_freeze_is_obeyed_only_if_the_head_repeats_it():
    world = World()
    world.submit(TaskSpec("true"))
    world.advance(1)
    start, node = world.launches[0].order, core.NodeCore({})
    node.handle(core.Connected(), 0)
    thaw = start.patience + 1
    assert node.handle(Orders(1, []), thaw) == node.handle(Orders(2, [start]), thaw + 0.1) == []
    assert node.handle(core.Tick(), node.wake_at) == [core.Send(node.heartbeat())]
    assert [type(effect) for effect in node.handle(Orders(3, [start]), thaw + 1.1)] == [Start]

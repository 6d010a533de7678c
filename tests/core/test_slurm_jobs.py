"""Layouts, arrays, conditions on parents, and steps."""

import pytest

from packhorse import InvalidRequest, JobSpec, Resources, TaskSpec
from packhorse.model import api
from packhorse.model.spec.states import Condition, Syntax
from packhorse.model.spec.values import Layout
from packhorse.scheduler import events
from packhorse.scheduler.handlers import client_liveness, step_requests
from packhorse.store import recovery
from tests.support.world import USER, World


def submit(world, layout, command="sleep 100", held=False, **job):
    cores = Resources(layout.cores, layout.most_cores)
    task = TaskSpec(command, resources=cores, allocation_only=held, syntax=Syntax.SLURM)
    return world.submit(task, layout=layout, **job)


def run_step(world, job, command, **shape):
    number = world.do(events.CreateStep, job, api.NewStep(program=api.Program(arguments=[command]), **shape)).step_id
    if number:
        world.do(events.StartStep, job, number)
    return number and [task.node for task in world.query(step_requests.describe, job, number).tasks]


@pytest.fixture
def uneven():
    world = World(0)
    for name, cores in (("n1", 2), ("n2", 6), ("n3", 3)):
        world.add_node(name, cores)
    return world


@pytest.mark.parametrize(
    ("layout", "allocation"),
    [
        (Layout(2, 2), {"n2": 4}),
        (Layout(4, 2), {"n2": 6, "n3": 2}),
        (Layout(3, nodes=2), {"n1": 2, "n2": 1}),
        (Layout(9, nodes=2), {"n2": 6, "n3": 3}),
        (Layout(5, tasks_per_node=2), {"n1": 2, "n2": 2, "n3": 1}),
        (Layout(1, nodes=1, most_nodes=9, tasks_implied=True), {"n1": 1, "n2": 1, "n3": 1}),
        (Layout(3, nodes=1, tasks_per_node=3, most_nodes=3, tasks_implied=True), {"n2": 3, "n3": 3}),
        (Layout(9, nodes=1, most_nodes=3), {"n1": 2, "n2": 4, "n3": 3}),
        (Layout(3, 3, nodes=1, most_nodes=3), {"n2": 6, "n3": 3}),
    ],
)
def test_a_layout_is_met(uneven, layout, allocation):
    assert uneven.job(submit(uneven, layout)).allocation == allocation


def test_a_layout_that_could_never_be_met_fails_although_there_are_cores_enough(uneven):
    assert "3 tasks of 3 cores on 3 nodes" in uneven.job(submit(uneven, Layout(3, 3, nodes=3))).error_message


def test_a_range_of_nodes_starts_with_those_that_are_free_and_keeps_to_them():
    world = World(3, cores=2)
    submit(world, Layout(2), "sleep 1")
    job = submit(world, Layout(2, nodes=1, tasks_per_node=2, most_nodes=3, tasks_implied=True))
    world.advance(5)
    assert (world.cores_of(job), world.launched(job)[0].order.slurm["SLURM_NTASKS"]) == (4, "4")


@pytest.mark.parametrize(
    ("layout", "tasks"),
    [
        (Layout(2, nodes=2, tasks_implied=True), "4(x2)"),
        (Layout(2, 2, nodes=2, tasks_implied=True), "2(x2)"),
        (Layout(2, nodes=2, tasks_per_node=1, tasks_implied=True), "1(x2)"),
        (Layout(2), "2"),
    ],
)
def test_whole_nodes_are_filled_with_tasks_unless_those_were_counted(layout, tasks):
    world = World(2, cores=4)
    assert world.launched(submit(world, layout, exclusive=True))[0].order.slurm["SLURM_TASKS_PER_NODE"] == tasks


def test_whole_nodes_come_with_all_of_their_gpus():
    world = World(0)
    world.add_node("n1", 2, gpus=2)
    job = submit(world, Layout(), "sleep 1", exclusive=True)
    later = world.submit(TaskSpec("true", gpus=2))
    world.advance(2)
    assert (world.launched(job)[0].order.gpus, world.job(later).state) == ([0, 1], "Finished")


def test_an_exclusive_layout_takes_whole_nodes_and_memory_is_set_aside_for_each_node():
    world = World(2, cores=4)
    assert world.cores_of(submit(world, Layout(), exclusive=True)) == 4
    first, second = (submit(world, Layout(2), node_memory=600) for _ in range(2))
    assert (world.launched(first)[0].order.memory_mb, world.job(second).state) == (600, "Queued")


def test_an_array_keeps_to_its_limit_across_a_restart():
    world = World(cores=8)
    request = api.NewJob(spec=JobSpec(), tasks=[TaskSpec("sleep 1")], array=api.Array(indices=[0, 2, 4, 6, 8], limit=2))
    assert world.ask(events.CreateJob(USER, request)).job_id == 1
    world.advance(0.5)
    assert world.why(3) == "Its array may run only 2 at a time."
    world.kill_head()
    world.start_head()
    world.advance(5)
    assert [int(each.time) for each in world.launches] == [0, 0, 1, 1, 2]
    assert (world.job(5).element.index, world.job(5).element.step, world.job(5).element.array_id) == (8, 2, 5)


@pytest.mark.parametrize(
    ("command", "ran"),
    [
        ("sleep 1", ["Started", "Finished", "Ended", "Corresponding"]),
        ("sleep 1 exit 1", ["Started", "Ended", "Unsuccessful", "AnyUnsuccessful"]),
    ],
)
def test_conditions_on_a_parent(command, ran):
    world = World(cores=8)
    parent = world.submit(command)
    for condition in Condition:
        world.submit(TaskSpec("true", name=condition), parent_jobs=(parent,), parent_conditions={parent: condition})
    world.advance(2)
    assert [each.name for each in world.launches[1:]] == ran


def array_of_three(world):
    """Its jobs are 1, 2 and 3. They run one after another, for ten seconds each."""
    array = api.Array(indices=[1, 2, 3], limit=1)
    world.ask(events.CreateJob(USER, api.NewJob(tasks=[TaskSpec("sleep 10")], array=array)))


def after_array(world, condition):
    return world.submit("true", parent_jobs=(1, 2, 3), parent_conditions=dict.fromkeys((1, 2, 3), condition))


@pytest.mark.parametrize("canceled", [(), (1,), (2,), (3,), (1, 3)])
def test_a_job_can_wait_for_an_array_to_end_with_any_one_failure(canceled):
    world = World(cores=8)
    array_of_three(world)
    handlers = []
    for element in (1, 2, 3):
        handlers.append(after_array(world, Condition.ANY_UNSUCCESSFUL))
        world.advance(1)
        world.kill_head()
        world.start_head()
        world.advance(1)
        assert {world.job(each).state for each in handlers} == {"Queued"}
        if element in canceled:
            world.cancel(element)
        while not world.job(element).state.ended:
            world.advance(1)
    handlers.append(after_array(world, Condition.ANY_UNSUCCESSFUL))
    world.advance(1)
    assert {world.job(each).state for each in handlers} == {"Finished" if canceled else "Queued"}


def test_a_requeued_element_is_awaited_again_by_those_that_wait_for_its_array():
    world = World(cores=8)
    array_of_three(world)
    merge, handler = (after_array(world, each) for each in (Condition.ENDED, Condition.ANY_UNSUCCESSFUL))
    world.cancel(1)
    world.advance(1)
    world.do(events.RequeueJob, 1)
    world.advance(40)
    assert (world.job(merge).state, world.job(handler).state) == ("Finished", "Queued")
    assert world.job(merge).start_time >= world.job(1).end_time > world.job(3).end_time


def test_steps_share_out_the_cores_of_their_job():
    world = World(2)
    job = submit(world, Layout(4, nodes=2), held=True)
    assert run_step(world, job, "true") == ["n1", "n2"]
    assert run_step(world, job, "true", tasks=3) == ["n1", "n1", "n2"]
    assert [run_step(world, job, "sleep 5", tasks=1) for _ in range(5)] == [["n1"], ["n2"], ["n1"], ["n2"], ""]
    assert run_step(world, job, "true", tasks=4, overlap=True)
    with pytest.raises(InvalidRequest, match="too few"):
        run_step(world, job, "true", tasks=5)
    world.advance(5)
    assert run_step(world, job, "exit 2", tasks=1, only_nodes=("N2",)) == ["n2"]
    world.do(events.ReleaseJob, job, 768)
    assert (world.job(job).state, world.job(job).exit_status) == ("Failed", 768)


def test_a_canceled_job_gives_its_steps_the_grace_period_although_its_script_dies_at_once():
    world = World(2, grace_period=5)
    job = submit(world, Layout(2, nodes=2))
    run_step(world, job, "sleep 99 ignore")
    world.cancel(job)
    world.advance(4)
    assert (world.job(job).state, world.cores_of(job)) == ("Canceling", 2)
    world.advance(2)
    assert world.job(job).state == "Canceled"


def test_work_ends_when_its_client_falls_silent():
    world = World(inactive_limit=60, heartbeat_interval=10)
    job = submit(world, Layout(), held=True)
    run_step(world, job, "sleep 999")
    for _ in range(10):
        world.advance(15)
        world.query(client_liveness.stay, job, None)
    assert (world.job(job).state, world.query(step_requests.describe, job, "0").ended) == ("Running", True)
    world.advance(75)
    assert "silent" in world.job(job).error_message


def test_a_step_is_bounded_and_keeps_no_variables_once_it_has_ended():
    world = World()
    job = submit(world, Layout(), held=True)
    large = api.Program(arguments=["true"], env={f"V{number}": "x" * 100_000 for number in range(21)})
    with pytest.raises(InvalidRequest, match="2 MiB"):
        world.do(events.CreateStep, job, api.NewStep(program=large))
    world.do(events.CreateStep, job, api.NewStep(program=api.Program(arguments=["true"], env={"A": "b"})))
    world.do(events.StartStep, job, "0")
    assert world.read(recovery.load_jobs, [job])[0].steps[0].program.env == {}


def test_steps_get_gpus_of_their_own_and_keep_them_over_a_restart():
    world = World(0)
    for name in ("g1", "g2"):
        world.add_node(name, 4, gpus=2)
    layout = Layout(tasks=8, nodes=2)
    job = world.submit(TaskSpec("sleep 100", resources=Resources(8, 8), gpus=2), layout=layout)
    world.advance(1)
    with pytest.raises(InvalidRequest, match="too few GPUs"):
        run_step(world, job, "true", tasks=1, gpus=3)
    assert run_step(world, job, "sleep 10", gpus_per_node=1) == ["g1", "g2"]
    world.kill_head()
    world.start_head()
    world.advance(1)
    assert not run_step(world, job, "sleep 10", tasks=1, gpus=2)
    assert run_step(world, job, "sleep 10", gpus=2) == ["g1", "g2"]
    assert not run_step(world, job, "sleep 10", tasks=1, gpus=1)
    assert run_step(world, job, "sleep 10", tasks=1, gpus=2, overlap=True) == ["g1"]
    world.advance(1)
    assert [run.order.gpus for run in world.launched(job) if run.order.step] == [[0], [0], [1], [1], [0, 1]]

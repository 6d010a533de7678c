"""Jobs and steps whose layout speaks of GPUs, sockets or a node's least cores."""

import pytest
from msgspec.structs import replace

from packhorse import Resources, TaskSpec
from packhorse.model import api
from packhorse.model.protocol.messages import Gpu
from packhorse.model.spec.states import Syntax, Unit
from packhorse.model.spec.values import Binding, BindingLevel, Layout
from packhorse.scheduler import events
from tests.support.world import World


@pytest.fixture
def world():
    world = World(0)
    world.add_node("n1", 8, sockets=2, gpus=1)
    world.add_node("n2", 8, sockets=2, gpus=3)
    return world


def submit(world, layout, command="sleep 100", **job):
    cores = Resources(layout.cores, layout.most_cores)
    task = TaskSpec(command, resources=cores, gpus=layout.gpus_per_task, syntax=Syntax.SLURM)
    return world.submit(task, layout=layout, **job)


def held(world, job):
    return {name: sorted(each.slots) for name, each in world.scheduler.cluster.jobs[job].allocations.items()}


def ranks(world, job, binding, **shape):
    program = api.Program(arguments=["sleep 50"], binding=binding)
    step_id = world.do(events.CreateStep, job, api.NewStep(program=program, **shape)).step_id
    world.do(events.StartStep, job, step_id)
    orders = (run.order for run in world.launched(job))
    return [order for order in orders if order.step and order.step.number == int(step_id)]


@pytest.mark.parametrize(
    ("layout", "slots", "tasks"),
    [
        (Layout(4, gpus_per_task=1), {"n1": [-1, 0], "n2": [-3, -2, -1, 0, 1, 2]}, "1,3"),
        (Layout(3, gpus_per_task=1, tasks_per_gpu=2), {"n2": [-2, -1, 0, 1, 2]}, "3"),
        (Layout(3, 2, tasks_per_socket=1), {"n1": [0, 1, 4, 5], "n2": [0, 1]}, "2,1"),
        (Layout(2, nodes=2, cores_per_node=3), {"n1": [0, 1, 2], "n2": [0, 1, 2]}, "1(x2)"),
    ],
)
def test_a_job_holds_what_its_tasks_need_on_each_node(world, layout, slots, tasks):
    job = submit(world, layout)
    assert (held(world, job), world.launches[0].order.slurm["SLURM_TASKS_PER_NODE"]) == (slots, tasks)


@pytest.mark.parametrize(
    "layout", [Layout(5, gpus_per_task=1), Layout(5, tasks_per_socket=1), Layout(cores_per_node=9)]
)
def test_one_that_could_never_fit_is_refused(world, layout):
    assert "do not fit" in world.job(submit(world, layout)).error_message


def test_a_job_that_waits_for_the_gpus_of_its_tasks_is_not_passed_for_ever(world):
    submit(world, Layout(gpus_per_task=1), "sleep 10", runtime=20)
    wide = submit(world, Layout(4, gpus_per_task=1))
    late = submit(world, Layout(gpus_per_task=1), runtime=200)
    assert not world.launched(wide) + world.launched(late)
    world.advance(11)
    assert (len(world.launched(wide)), world.launched(late)) == (1, [])


def test_a_type_picks_among_the_gpus_of_one_node(world):
    node = world.nodes["n2"]
    models = "NVIDIA T400", "NVIDIA A100-PCIE-40GB", "NVIDIA A100-PCIE-40GB"
    node.hardware = replace(node.hardware, gpus=tuple(Gpu(str(number), model) for number, model in enumerate(models)))
    node.hang_up()
    world.advance(5)
    beside = world.submit(TaskSpec("sleep 10", gpus=1), gpu_type="a100")
    as_unit = world.submit(TaskSpec("sleep 20", resources=Resources(1, 1, Unit.GPU)), gpu_type="a100")
    waiting = submit(world, Layout(gpus_per_task=1), gpu_type="A100")
    assert (held(world, beside), held(world, as_unit), held(world, waiting)) == ({"n2": [-2, 0]}, {"n2": [-3]}, {})
    world.advance(11)
    assert held(world, waiting) == {"n2": [-2, 0]}
    refused = world.submit(TaskSpec("true", gpus=1), gpu_type="a10")
    assert "2 nodes without 1 GPU of the type a10" in world.job(refused).error_message


def test_steps_that_run_together_are_bound_to_different_cores_also_after_a_restart(world):
    job, by_cores = submit(world, Layout(4, 2, nodes=1)), Binding(BindingLevel.CORES)
    assert [order.step.cores for order in ranks(world, job, by_cores, tasks=2)] == [[0, 1], [4, 5]]
    world.start_head()
    world.advance(1)
    assert [order.step.cores for order in ranks(world, job, by_cores, tasks=2)] == [[2, 3], [6, 7]]


def test_a_step_follows_the_gpus_and_each_rank_sees_its_own(world):
    job = submit(world, Layout(4, gpus_per_task=1), exclusive=True)
    found = ranks(world, job, Binding(gpus_per_task=1), tasks=4, gpus_per_task=1)
    assert [(order.node, order.gpus) for order in found] == [("n1", [0]), ("n2", [0]), ("n2", [1]), ("n2", [2])]

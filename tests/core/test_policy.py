"""Who gets which cores, on the pure core with a simulated clock."""

import pytest

from packhorse import Bounds, Resources, Sweep, TaskSpec, Unit
from packhorse.model.api import Counts
from packhorse.scheduler import events
from packhorse.scheduler.placement import cycle
from tests.support.world import World


def wide(command, least, most=None, unit=Unit.CORE, **fields):
    return TaskSpec(command, resources=Resources(least, most or least, unit), **fields)


def test_jobs_start_by_priority_and_then_in_order_of_submission():
    world = World(cores=1)
    first = world.submit("sleep 5")
    low, early, high, late = (world.submit("true", priority=priority) for priority in (1000, 2000, 2001, 2000))
    world.advance(6)
    assert [launch.order.job_id for launch in world.launches] == [first, high, early, late, low]


def test_a_job_that_does_not_fit_yet_is_not_overtaken():
    world = World()
    world.submit("sleep 5")
    big, small = world.submit(wide("true", 2)), world.submit("true")
    assert world.why(big) == "It needs 2 cores; of 1 node, 1 has 1 free. It starts when enough work ends."
    assert world.why(small) == (
        "Job 2 was submitted earlier and is waiting for the same nodes. A higher priority would let this one start now."
    )
    world.advance(6)
    assert [launch.order.job_id for launch in world.launches[1:]] == [big, small]


def test_a_waiting_job_holds_up_only_the_nodes_that_it_may_use():
    world = World(nodes=2)
    world.submit("sleep 99", requested_nodes=("n1",))
    world.submit(wide("true", 2), requested_nodes=("n1",))
    assert [launch.node for launch in world.launched(world.submit("true"))] == ["n2"]


def test_an_impossible_job_blocks_nobody_and_runs_when_a_node_for_it_arrives():
    world = World(skip_resource_validation=True)
    impossible = world.submit(wide("true", 8), priority=4000)
    assert world.job(world.submit("true")).state == "Finished"
    assert world.why(impossible) == "It needs 8 cores, and the nodes that it may use have 2."
    world.add_node("big", 8)
    world.advance(0.1)
    assert world.job(impossible).state == "Finished"


def test_a_job_grows_with_its_work_and_shrinks_to_its_minimum():
    world = World(nodes=3)
    job = world.submit("sleep 99", resources=Resources(2, 5))
    assert world.cores_of(job) == 2
    world.do(events.AddTask, job, TaskSpec("sleep 10", sweep=Sweep(1, 8)))
    assert world.cores_of(job) == 5
    world.advance(21)
    assert world.cores_of(job) == 2


def test_growing_and_shrinking_can_be_switched_off():
    world = World(cores=4, grow=False, shrink=False)
    job = world.submit("sleep 99", "sleep 1")
    world.advance(2)
    assert world.cores_of(job) == 2
    world.do(events.AddTask, job, TaskSpec("sleep 10", sweep=Sweep(1, 8)))
    assert world.cores_of(job) == 2


def test_a_higher_priority_takes_a_sweeps_cores_between_its_subtasks():
    world = World()
    sweep = world.submit(TaskSpec("sleep 0.01", sweep=Sweep(1, 1000)))
    world.advance(1)
    urgent = world.submit(wide("sleep 1", 2), priority=3000)
    world.advance(0.2)
    assert (world.job(urgent).state, world.job(sweep).state) == ("Running", "Queued")
    world.advance(10)
    assert world.job(sweep).counts == Counts(finished=1000)
    assert set(world.starts.values()) == {1}


def test_a_sweep_that_cannot_use_the_last_cores_leaves_them_to_others():
    world = World(cores=6)
    world.submit(wide("sleep 10", 4, sweep=Sweep(1, 9)))
    assert world.job(world.submit("true")).state == "Finished"


@pytest.mark.parametrize(
    ("task", "nodes"),
    [
        (wide("true", 3), [("n1", 3)]),
        (wide("true", 6), [("n1", 4), ("n2", 2)]),
        (wide("true", 2, 99), [("n1", 4), ("n2", 4)]),
        (wide("true", 2, 99, single_node=True), [("n1", 4)]),
        (wide("true", 1, unit=Unit.SOCKET), [("n1", 2)]),
        (wide("true", 3, unit=Unit.SOCKET), [("n1", 4), ("n2", 2)]),
        (wide("true", 2, unit=Unit.NODE), [("n1", 4), ("n2", 4)]),
        (TaskSpec("true", required_nodes=("n2", "n1")), [("n2", 1), ("n1", 1)]),
    ],
)
def test_a_run_gets_as_many_whole_units_as_it_can_use_on_as_few_nodes_as_possible(task, nodes):
    world = World(nodes=2, cores=4, sockets=2)
    world.submit(task)
    assert [launch.order.nodes for launch in world.launches] == [nodes]


def test_a_socket_with_a_busy_core_is_not_given_out():
    world = World(cores=4, sockets=2)
    world.submit("sleep 99")
    world.submit(wide("true", 1, unit=Unit.SOCKET))
    assert world.launches[1].order.cores == [2, 3]


def test_an_exclusive_job_shares_its_node_only_with_itself():
    world = World(cores=4)
    world.submit("sleep 5")
    exclusive, later = world.submit("sleep 5", "sleep 5", exclusive=True), world.submit("true")
    world.advance(6)
    assert (world.job(exclusive).counts.running, world.job(later).state) == (2, "Queued")
    assert not world.launched(exclusive)[0].order.pin


def test_exclusive_subtasks_run_one_to_a_node():
    world = World(nodes=2, cores=4)
    world.submit(TaskSpec("sleep 5", sweep=Sweep(1, 4), exclusive=True))
    assert [launch.node for launch in world.launches] == ["n1", "n2"]


@pytest.mark.parametrize(
    ("fields", "node"),
    [
        ({"cores_per_node": Bounds(3, 4)}, "middle"),
        ({"memory_per_node": Bounds(5000)}, "middle"),
        ({"order_by": ("cores",)}, "large"),
        ({"order_by": ("-memory", "-cores")}, "n1"),
        ({"requested_nodes": ("LARGE",)}, "large"),
        ({"excluded_nodes": ("n1", "middle")}, "large"),
    ],
)
def test_a_job_chooses_its_nodes(fields, node):
    world = World()
    world.add_node("middle", 4, memory_mb=8000)
    world.add_node("large", 8)
    world.submit("true", **fields)
    assert [launch.node for launch in world.launches] == [node]


def test_a_single_node_job_never_grows_onto_a_second():
    world = World(nodes=2)
    job = world.submit(TaskSpec("sleep 1", sweep=Sweep(1, 6)), single_node=True)
    world.advance(4)
    assert (world.job(job).state, world.job(job).used_nodes) == ("Finished", {"n1": 2})


def test_excluding_a_node_moves_the_running_tasks_off_it():
    world = World(nodes=2, cores=1)
    job = world.submit("sleep 5")
    world.modify(job, excluded_nodes=["n1"])
    world.advance(6)
    assert ([launch.node for launch in world.launches], world.job(job).state) == (["n1", "n2"], "Finished")


def test_a_pass_that_runs_out_of_budget_goes_on_in_the_next_batch(monkeypatch):
    monkeypatch.setattr(cycle, "PASS_BUDGET", 3)
    world = World(nodes=2, cores=8)
    job = world.submit(TaskSpec("sleep 99", sweep=Sweep(1, 99)))
    assert world.job(job).counts.running == 16


def test_a_plain_job_takes_one_pass_to_start_and_one_to_end():
    world = World()
    world.advance(1)
    before = world.scheduler.cluster.passes.count
    assert world.job(world.submit("true")).state == "Finished"
    assert world.scheduler.cluster.passes.count - before == 2


def test_a_pass_visits_one_job_of_a_long_line_of_equals(monkeypatch):
    world = World(cores=1)
    for _ in range(50):
        world.submit("sleep 10")
    visits, serve = [], cycle._serve
    monkeypatch.setattr(
        cycle, "_serve", lambda cluster, job, *rest: (visits.append(job.id), serve(cluster, job, *rest))
    )
    world.advance(10)
    assert set(visits) == {2, 3}  # The first has ended, and needs no turn.

"""Leases, lost nodes and the per-node tasks, on the pure cores with a simulated clock."""

from itertools import pairwise

import pytest

from packhorse import Resources, Sweep, TaskSpec, TaskState, TaskType, Unit
from packhorse.model import api
from packhorse.model.api import Counts, TaskAction
from packhorse.scheduler import events
from packhorse.scheduler.execution import tasks
from packhorse.store import queries
from tests.support.world import World


def prep(command="sleep 1"):
    return TaskSpec(command, name="prep", type=TaskType.NODE_PREP)


def release(command="sleep 1"):
    return TaskSpec(command, name="release", type=TaskType.NODE_RELEASE)


def lease_sizes(world):
    return list({launch.order.work_id: len(launch.order.numbers) for launch in world.launches}.values())


def test_a_million_subtasks_are_one_range_until_they_run():
    world = World()
    job = world.submit(TaskSpec("sleep 9", sweep=Sweep(1, 1_000_000)))
    assert world.scheduler.cluster.jobs[job].tasks[0].ledger.pending.spans() == [(3, 1_000_000)]
    world.cancel(job)
    assert world.job(job).counts == Counts(failed=2, canceled=999_998)
    assert len(world.read(queries.results, job, api.ResultFilter())) == 2


def test_a_lease_holds_about_a_tenth_of_a_second_of_work():
    world = World(cores=1)
    world.submit(TaskSpec("sleep 0.004", sweep=Sweep(1, 500)))
    world.advance(5)
    assert max(lease_sizes(world)) in (24, 25)


@pytest.mark.parametrize("fields", [{"command": "sleep 0.2"}, {"command": "true", "rerunnable": False}])
def test_long_or_unrerunnable_work_is_never_prefetched(fields):
    world = World()
    world.submit(TaskSpec(sweep=Sweep(1, 30), **fields))
    world.advance(5)
    assert lease_sizes(world) == [1] * 30


def test_a_node_hands_back_what_waits_behind_a_slow_subtask():
    world = World()
    job = world.submit(TaskSpec("sleep 999 if 100", sweep=Sweep(1, 500)))
    world.advance(5)
    assert world.job(job).counts == Counts(running=1, finished=499)
    assert set(world.starts.values()) == {1}


def test_canceling_a_prefetched_subtask_spares_the_one_that_runs():
    world = World(cores=1)
    job = world.submit(TaskSpec("sleep 0.01", sweep=Sweep(1, 200)))
    world.advance(0.5)
    (lease,) = world.scheduler.cluster.leases.values()
    victim = lease.numbers[-1]
    assert victim not in [launch.number for launch in world.launches]
    world.do(events.StopTask, job, 1, TaskState.CANCELED, TaskAction(subtask=victim))
    world.advance(5)
    assert world.job(job).counts == Counts(finished=199, canceled=1)


def test_a_short_silence_kills_nothing():
    world = World()
    job = world.submit("sleep 100")
    world.nodes["n1"].kill_manager()
    world.advance(85)
    world.nodes["n1"].start_manager()
    world.advance(20)
    assert (world.job(job).state, len(world.launches)) == ("Finished", 1)


def test_a_lost_node_costs_a_retry_and_its_old_attempt_is_killed_on_its_return():
    world = World(nodes=2)
    job = world.submit("sleep 500", TaskSpec("sleep 500", rerunnable=False))
    world.nodes["n1"].cut_off = True
    world.advance(125)
    assert [(task.state, task.result.nodes) for task in world.tasks(job)] == [
        ("Running", {"n2": 1}),
        ("Failed", {"n1": 1}),
    ]
    assert world.launches[-1].order.retries[1].count == 1
    world.nodes["n1"].cut_off = False
    world.advance(1)
    world.nodes["n1"].dial()
    world.advance(1)
    assert [launch.end_time is not None for launch in world.launches] == [True, True, False]
    assert world.tasks(job)[0].state == "Running"


def test_prefetched_work_on_a_lost_node_costs_no_retry():
    world = World(cores=1)
    job = world.submit(TaskSpec("sleep 0.01", sweep=Sweep(1, 100)))
    world.advance(0.4)
    assert len(next(iter(world.scheduler.cluster.leases.values())).numbers) > 2
    world.nodes["n1"].reboot()
    world.nodes["n1"].runners.clear()
    world.nodes["n1"].start_manager()
    world.advance(5)
    assert world.job(job).counts == Counts(finished=100)
    assert sum(result.retries for result in world.subtasks(job)) == 1


@pytest.mark.parametrize(
    ("settings", "job_fields", "runs"),
    [({"task_retry_count": 2}, {}, 3), ({"job_retry_count": 1}, {}, 2), ({}, {"fail_on_task_failure": True}, 1)],
)
def test_retries_after_cluster_faults_are_bounded(settings, job_fields, runs):
    world = World(**settings)
    job = world.submit("sleep 99", **job_fields)
    for _ in range(6):
        world.nodes["n1"].reboot()
        world.nodes["n1"].start_manager()
        world.advance(1)
    assert (world.job(job).state, len(world.launches)) == ("Failed", runs)


def test_a_run_that_spans_a_lost_node_is_stopped_and_runs_again():
    world = World(nodes=3, cores=1)
    job = world.submit(TaskSpec("sleep 500", resources=Resources(2, 2)))
    world.nodes["n2"].cut_off = True
    world.advance(700)
    assert [dict(launch.order.nodes) for launch in world.launches] == [{"n1": 1, "n2": 1}, {"n1": 1, "n3": 1}]
    assert world.job(job).state == "Finished"


def test_a_process_that_will_not_die_drains_its_node_until_it_has_gone():
    world = World(grace_period=1)
    job = world.submit("sleep 100 immortal")
    world.cancel(job)
    world.advance(12)
    waiting = world.submit("true")
    assert (world.job(job).state, world.job(waiting).state) == ("Canceled", "Queued")
    assert "drained (a process of an ended task cannot be killed)" in world.why(waiting)
    world.advance(100)
    assert world.job(waiting).state == "Finished"


def test_each_node_is_prepared_as_the_job_grows_and_released_as_it_shrinks():
    world = World(nodes=2, cores=1)
    job = world.submit(prep(), TaskSpec("sleep 50", name="long"), release())
    world.advance(5)
    world.do(events.AddTask, job, TaskSpec("sleep 2", name="short"))
    world.advance(60)
    order = [(launch.node, launch.name) for launch in world.launches]
    assert order == [
        ("n1", "prep"),
        ("n1", "long"),
        ("n2", "prep"),
        ("n2", "short"),
        ("n2", "release"),
        ("n1", "release"),
    ]
    assert world.job(job).state == "Finished"


def test_a_sweep_keeps_its_nodes_between_subtasks():
    world = World(nodes=2)
    world.submit(prep(), TaskSpec("sleep 1", sweep=Sweep(1, 40)), release())
    world.advance(20)
    assert [launch.name for launch in world.launches if launch.name] == ["prep", "prep", "release", "release"]


def test_a_node_whose_preparation_fails_is_left_out_of_that_job_only():
    world = World(nodes=3, cores=1)
    job = world.submit(prep("exit 1 on n2"), TaskSpec("sleep 1", sweep=Sweep(1, 9)), release())
    other = world.submit("true")
    world.advance(20)
    assert [launch.name for launch in world.launched(job) if launch.node == "n2"] == ["prep"]
    assert (world.job(job).state, world.job(other).used_nodes) == ("Finished", {"n2": 1})


def test_a_job_fails_with_the_preparation_error_when_no_node_is_left():
    world = World(nodes=3)
    job = world.submit(prep("exit 7"), "true")
    assert (world.job(job).state, len(world.launches)) == ("Failed", 3)
    assert "Node Preparation failed on 3 nodes, last on n3. Exit code 7" in world.job(job).error_message


@pytest.mark.parametrize(("force", "releases"), [(False, 2), (True, 0)])
def test_release_runs_on_cancel_but_not_on_forced_cancel(force, releases):
    world = World(nodes=2)
    job = world.submit("sleep 99", release(), resources=Resources(2, 2, Unit.NODE))
    world.cancel(job, force=force)
    world.advance(2)
    assert (world.job(job).state, len(world.launches) - 1) == ("Canceled", releases)


def test_the_release_timeout_is_reserved_out_of_the_jobs_run_time():
    world = World(release_timeout=15)
    job = world.submit("sleep 999", release("sleep 999 ignore"), runtime=60)
    world.advance(61)
    work, cleanup = world.launches
    assert (round(work.end_time), round(cleanup.end_time), world.job(job).state) == (45, 60, "Canceled")


def test_a_service_fills_the_job_and_is_restarted_where_it_exits():
    world = World(nodes=2)
    job = world.submit(TaskSpec("sleep 20", type=TaskType.SERVICE), resources=Resources(1, 3))
    world.advance(41)
    assert world.job(job).counts == Counts(running=3, finished=6)
    assert [launch.number for launch in world.launches] == list(range(1, 10))


def test_a_target_caps_growth_between_the_minimum_and_the_maximum_and_stops_nothing():
    world = World(nodes=3)
    job = world.submit(TaskSpec("sleep 20", type=TaskType.SERVICE), resources=Resources(2, 5), target_resources=1)
    running = []
    for target, seconds in ((1, 1), (3, 1), (9, 1), (3, 1), (3, 20), (0, 1)):
        world.modify(job, target_resources=target)
        world.advance(seconds)
        running.append(world.job(job).counts.running)
    assert running == [2, 3, 5, 5, 3, 5]


def test_a_crashing_service_waits_longer_each_time_and_can_be_canceled_at_once():
    world = World(cores=1)
    job = world.submit(TaskSpec("exit 1", type=TaskType.SERVICE))
    world.advance(200)
    gaps = [round(later.time - earlier.time, 1) for earlier, later in pairwise(world.launches)]
    assert gaps == [0, 0.3, 0.5, 1, 2, 4, 8, 16, 32, 60, 60]
    world.cancel(job)
    assert world.job(job).state == "Canceled"


def test_setting_the_target_forgives_a_service_its_crashes():
    world = World(cores=1)
    job = world.submit(TaskSpec("exit 1", type=TaskType.SERVICE), target_resources=1)
    world.advance(5)
    world.modify(job, target_resources=1)
    world.advance(4)
    gaps = [round(later.time - earlier.time, 1) for earlier, later in pairwise(world.launches)]
    assert gaps == [0, 0.3, 0.5, 1, 2, 4, 0, 0.3, 0.5]


def test_a_service_keeps_a_bounded_number_of_records(monkeypatch):
    monkeypatch.setattr(tasks, "SERVICE_RECORDS_KEPT", 50)
    world = World(cores=4)
    job = world.submit(TaskSpec("sleep 11", type=TaskType.SERVICE))
    world.advance(11 * 76)
    assert [result.subtask_id for result in world.subtasks(job)] == list(range(251, 305))
    assert world.job(job).counts.finished == 300

"""Short different tasks wait in line on their node, on the pure cores with a simulated clock."""

import pytest

from packhorse import Resources, TaskSpec, TaskState
from packhorse.model import api
from packhorse.model.api import Counts, TaskAction
from packhorse.scheduler import events
from packhorse.store import queries
from tests.support.world import USER, World

SHORT = "sleep 0.004"


def lined_up(world):
    return [launch.order.task_id for launch in world.launches if launch.order.after]


def waiting_in_line(world):
    return [lease for lease in world.scheduler.cluster.leases.values() if lease.ahead]


def behind_a_long_task(world, **job):
    """Returns a job whose task 7 has just begun a long run on the one core, with others in line behind it."""
    job_id = world.submit(*[SHORT] * 6, "sleep 9", *[SHORT] * 40, **job)
    world.advance(0.03)
    assert world.launches[-1].order.task_id == 7 and waiting_in_line(world)
    return job_id


def test_short_tasks_follow_one_another_without_the_head():
    world = World(cores=1)
    job = world.submit(*[SHORT] * 100)
    longest = 0
    for _ in range(50):
        world.advance(0.01)
        longest = max(longest, len(waiting_in_line(world)))
    assert world.job(job).counts == Counts(finished=100)
    assert [launch.order.task_id for launch in world.launches] == list(range(1, 101))
    assert len(lined_up(world)) > 85 and 15 < longest <= 20


@pytest.mark.parametrize(
    ("task", "job"),
    [
        ({"command": "sleep 0.06"}, {}),
        ({"command": SHORT, "rerunnable": False}, {}),
        ({"command": SHORT, "fail_job_on_failure": True}, {}),
        ({"command": SHORT, "resources": Resources(2, 2)}, {}),
        ({"command": SHORT, "exclusive": True}, {}),
        ({"command": SHORT}, {"fail_on_task_failure": True}),
    ],
)
def test_only_short_plain_tasks_wait_in_line(task, job):
    world = World()
    job_id = world.submit(*[TaskSpec(**task)] * 20, **job)
    world.advance(3)
    assert (world.job(job_id).counts, lined_up(world)) == (Counts(finished=20), [])


def test_what_waits_in_line_is_still_queued():
    world = World(cores=1)
    job = behind_a_long_task(world)
    assert world.job(job).counts == Counts(finished=6, running=1, queued=40)
    assert [run.task_id for run in world.read(queries.running, job)] == [7]
    assert {(task.state, task.start_time) for task in world.tasks(job)[7:]} == {(TaskState.QUEUED, None)}


def test_what_waits_behind_a_long_task_goes_to_another_node():
    world = World(cores=1)
    job = behind_a_long_task(world)
    world.add_node("n2", 1)
    world.advance(1)
    assert world.job(job).counts == Counts(running=1, finished=46)
    assert set(world.starts.values()) == {1}


def test_a_task_that_is_canceled_in_line_never_starts():
    world = World(cores=1)
    job = behind_a_long_task(world)
    world.ask(events.StopTask(job, USER, 9, TaskState.CANCELED, TaskAction()))
    world.advance(10)
    assert world.job(job).counts == Counts(finished=46, canceled=1)
    assert (job, 9, 1) not in world.starts and world.tasks(job)[8].start_time is None


def test_a_canceled_job_starts_nothing_that_waited_in_line():
    world = World(cores=1)
    job = behind_a_long_task(world)
    world.cancel(job)
    assert (world.job(job).counts, len(world.launches)) == (Counts(finished=6, failed=1, canceled=40), 7)


def test_an_urgent_job_waits_for_one_line_at_most():
    world = World(cores=1)
    world.submit(*[SHORT] * 150)
    world.advance(0.1)
    asked, urgent = world.now, world.submit("true", priority=4000)
    world.advance(0.2)
    assert world.launched(urgent)[0].time - asked < 0.11


def test_a_lost_node_costs_a_retry_only_to_the_first_in_line():
    world = World(cores=1)
    job = behind_a_long_task(world)
    world.nodes["n1"].reboot()
    world.nodes["n1"].start_manager()
    world.advance(11)
    results = world.read(queries.results, job, api.ResultFilter())
    assert (len(results), [result.task_id for result in results if result.retries]) == (47, [7])


@pytest.mark.parametrize("daemon", ["head", "node manager"])
def test_a_restart_runs_each_task_of_a_line_once(daemon):
    world = World(cores=1)
    job, node = behind_a_long_task(world), world.nodes["n1"]
    for step in (world.kill_head, world.start_head) if daemon == "head" else (node.kill_manager, node.start_manager):
        step()
    world.advance(10)
    assert (world.job(job).counts, set(world.starts.values())) == (Counts(finished=47), {1})

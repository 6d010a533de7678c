"""Jobs that wait for their namesakes."""

from packhorse import JobSpec, TaskSpec
from packhorse.model import api
from packhorse.scheduler import events
from tests.support.world import USER, World


def starts(world):
    return [(launch.job_id, int(launch.time)) for launch in world.launches]


def test_singletons_run_one_after_another_across_a_restart():
    world = World(cores=8)
    world.submit("sleep 10", name="a")
    for _ in range(3):
        world.submit("sleep 10", name="a", singleton=True)
    world.submit("sleep 99", name="b", singleton=True)
    world.submit("sleep 99", name="a", singleton=True, user="bob")
    assert world.why(4) == "It waits for its parent job 1 to end."
    world.cancel(3)
    world.kill_head()
    world.start_head()
    world.advance(40)
    assert starts(world) == [(1, 0), (5, 0), (6, 0), (2, 10), (4, 20)]


def test_a_singleton_starts_when_its_namesake_is_renamed():
    world = World(cores=8)
    first, second = (world.submit("sleep 99", name="a", singleton=True) for _ in range(2))
    assert world.job(second).state == "Queued"
    world.modify(first, name="b")
    assert world.job(second).state == "Running"


def test_a_requeued_singleton_waits_for_a_later_namesake_that_runs():
    world = World(cores=8)
    first, second, third = (world.submit("sleep 10", name="a", singleton=True) for _ in range(3))
    world.cancel(first)
    world.do(events.RequeueJob, first)
    assert world.why(first) == f"It waits for its parent job {second} to end."
    world.advance(40)
    assert starts(world) == [(first, 0), (second, 0), (first, 10), (third, 20)]


def test_the_elements_of_an_array_do_not_wait_for_each_other():
    world = World(cores=8)
    spec = JobSpec(name="a", singleton=True)
    for _ in range(2):
        request = api.NewJob(spec=spec, tasks=[TaskSpec("sleep 10")], array=api.Array(indices=[1, 2]))
        world.ask(events.CreateJob(USER, request))
    world.advance(30)
    assert starts(world) == [(1, 0), (2, 0), (3, 10), (4, 10)]

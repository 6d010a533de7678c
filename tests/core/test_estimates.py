"""The expected starts of waiting jobs, against when they do start."""

from random import Random

import pytest

from packhorse.model import api
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.model.spec.values import Layout, Resources
from packhorse.scheduler import events
from packhorse.scheduler.handlers import trials
from packhorse.scheduler.placement import estimates
from tests.support.world import USER, World


def submit(world, cores, runtime, gpus=0, **job):
    return world.submit(TaskSpec("sleep 99999", resources=Resources(cores, cores), gpus=gpus), runtime=runtime, **job)


def expected(world):
    return {each.job_id: each for each in world.query(estimates.expected_starts)}


def waits(world, *jobs):
    """In whole minutes from the start of job 1."""
    starts, found = world.job(1).start_time, expected(world)
    return [round((found[job].time - starts).total_seconds() / 60) if job in found else None for job in jobs]


def test_each_job_waits_for_the_run_times_of_those_before_it():
    world = World(nodes=2, cores=2)
    submit(world, 2, 600)
    submit(world, 2, 1200)
    jobs = [submit(world, 2, 300), submit(world, 4, 600, layout=Layout(2, 2)), submit(world, 1, None)]
    jobs += [submit(world, 4, 60), submit(world, 1, 60, parent_jobs=(1,))]
    world.advance(1)
    assert waits(world, *jobs) == [10, 20, 30, None, None]
    assert (expected(world)[jobs[0]].nodes, sorted(expected(world)[jobs[1]].nodes)) == (
        list(world.job(1).allocation),
        ["n1", "n2"],
    )


@pytest.mark.parametrize("asked", [{"node_memory": 600}, {"process_memory": 600}, {"exclusive": True}, {"gpus": 1}])
def test_a_job_waits_for_memory_gpus_or_a_whole_node_though_cores_are_free(asked):
    world = World(nodes=0)
    world.add_node("n1", 8, gpus=1)
    world.advance(1)
    jobs = [submit(world, 1, 600, **asked) for _ in range(3)]
    world.advance(1)
    assert waits(world, *jobs) == [None, 10, 20]


@pytest.mark.parametrize("seed", range(3))
def test_no_job_starts_much_later_than_expected(seed):
    world, random = World(nodes=3, cores=4, heartbeat_interval=300), Random(seed)
    world.advance(1)
    jobs = [submit(world, random.randint(1, 12), 60 * random.randint(1, 5)) for _ in range(10)]
    world.advance(1)
    promised = expected(world)
    assert promised.keys() == {job for job in jobs if not world.job(job).start_time}
    world.advance(3600)
    assert max((world.job(job).start_time - each.time).total_seconds() for job, each in promised.items()) < 10


def test_a_trial_comes_after_every_element_of_an_array_and_leaves_no_job():
    def trial(cores, **spec):
        job = api.NewJob(spec=JobSpec(**spec), tasks=[TaskSpec("true", resources=Resources(cores, cores))])
        return world.query(trials.try_job, events.CreateJob(USER, job))

    world = World(nodes=1, cores=2)
    array = api.NewJob(spec=JobSpec(runtime=600), tasks=[TaskSpec("sleep 9999")], array=api.Array(indices=[*range(6)]))
    world.ask(events.CreateJob(USER, array))
    world.advance(1)
    assert round((trial(1).start.time - world.job(1).start_time).total_seconds() / 60) == 30
    assert trial(1, parent_jobs=(1,)).start is None
    with pytest.raises(InvalidRequest, match="3 cores"):
        trial(3)
    world.set_quota("project:wing", members=("bob",))
    with pytest.raises(InvalidRequest, match="not a member"):
        trial(1, project="wing")
    assert trial(2).job_id == world.submit("true") == 7


def test_a_job_is_expected_only_on_the_nodes_that_its_tasks_need():
    world = World(nodes=3, cores=2)
    submit(world, 6, 600)
    jobs = [submit(world, 1, 600, layout=Layout(1, 1), exclusive=True) for _ in range(3)]
    world.advance(1)
    assert waits(world, *jobs) == [10, 10, 10]
    assert sorted(expected(world)[job].nodes for job in jobs) == [["n1"], ["n2"], ["n3"]]

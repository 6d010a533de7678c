import random

import pytest

from packhorse import Resources, TaskSpec, WrongState
from packhorse.model.spec.values import Layout, Sweep
from tests.support.world import World


def job(world, cores, seconds, limit=None, **more):
    return world.submit(TaskSpec(f"sleep {seconds}", resources=Resources(cores, cores)), runtime=limit, **more)


def began(world, job_id):
    return round(world.launched(job_id)[0].time)


def test_a_job_jumps_the_queue_only_if_it_is_sure_to_be_gone_in_time():
    world = World(2, grace_period=5)
    job(world, 2, 100, limit=100)
    wide = job(world, 4, 10)
    endless, long, short = job(world, 1, 1), job(world, 1, 1, limit=101), job(world, 1, 90, limit=99)
    assert "With a run time that ends before then" in world.why(endless)
    assert "should start by" in world.why(wide)
    world.advance(200)
    assert [began(world, each) for each in (short, wide, endless, long)] == [0, 100, 110, 110]
    assert (world.job(short).backfilled, world.job(wide).backfilled) == (True, False)


def test_nothing_jumps_a_job_whose_start_no_limit_tells():
    world = World(cores=4)
    job(world, 1, 100, limit=1000), job(world, 1, 5), job(world, 4, 1)
    assert not world.launched(job(world, 1, 1, limit=10))


def test_nothing_jumps_a_job_for_which_a_sweep_is_making_way():
    world = World(cores=4, grace_period=0)
    job(world, 1, 1000, limit=1000)
    world.submit(TaskSpec("sleep 10", sweep=Sweep(1, 99)), priority=1000, runtime=9999, resources=Resources(max=2))
    wide, short = job(world, 3, 1), job(world, 1, 500, limit=500)
    world.advance(20)
    assert began(world, wide) == 10 < began(world, short)


@pytest.mark.parametrize(("depth", "jumps"), [(0, False), (3, False), (4, True), (-1, True)])
def test_look_ahead(depth, jumps):
    world = World(cores=2, backfill_depth=depth)
    job(world, 1, 100, limit=100), job(world, 2, 1)
    for _ in range(3):
        job(world, 1, 1)
    assert bool(world.launched(job(world, 1, 1, limit=10))) == jumps


def test_the_run_time_of_a_backfilled_job_can_only_fall():
    world = World(cores=2)
    job(world, 1, 100, limit=100), job(world, 2, 1)
    short = job(world, 1, 40, limit=50)
    world.kill_head()
    world.start_head()
    with pytest.raises(WrongState, match="backfilled"):
        world.modify(short, runtime=60)
    world.modify(short, runtime=45)


@pytest.mark.parametrize("seed", range(12))
def test_with_true_run_times_no_job_starts_later_than_it_would_in_plain_order(seed):
    def starts(depth):
        world, rng = (
            World(3, cores=3, backfill_depth=depth, grace_period=0, heartbeat_interval=9999),
            random.Random(seed),
        )
        for _ in range(25):
            cores, seconds = rng.choice([1, 1, 2, 3, 5, 9]), rng.choice([20, 50, 200, 600])
            job(world, cores, seconds, limit=seconds + 0.1, layout=Layout(cores) if rng.random() < 0.5 else None)
        world.advance(20_000)
        return [world.launched(job_id)[0].time for job_id in range(1, 26)]

    plain, backfilled = starts(0), starts(100)
    assert all(new <= old + 1 for old, new in zip(plain, backfilled, strict=True))
    assert sum(backfilled) < sum(plain)


def test_a_running_job_grows_by_backfill_as_soon_as_a_core_is_free():
    world = World(cores=5)
    job(world, 2, 1000, limit=1000), job(world, 1, 5, limit=9)
    growing = world.submit(TaskSpec("sleep 100", sweep=Sweep(1, 3)), runtime=300, priority=1000)
    job(world, 5, 1)
    world.advance(10)
    assert [round(launch.time) for launch in world.launched(growing)] == [0, 0, 5]

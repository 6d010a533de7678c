"""Preemption, Balanced mode, pools, licences and fair share."""

import pytest

from packhorse import Resources, Sweep, TaskSpec, TaskType
from packhorse.model.spec.states import Bias, Mode, Preemption
from tests.support.work import IMMEDIATE, sweep, wide
from tests.support.world import World


def shares(world, *jobs):
    return [world.cores_of(job) for job in jobs]


def stopped(world, job):
    return [run.subtask_id for run in world.subtasks(job)[:20] if run.retries]


@pytest.mark.parametrize(
    ("settings", "job", "start"),
    [({}, {}, 10), ({"preemption": Preemption.NONE}, {}, 30), ({}, {"preemptable": False}, 30), (IMMEDIATE, {}, 0)],
)
def test_when_a_higher_priority_gets_its_cores(settings, job, start):
    world = World(cores=4, **settings)
    low = sweep(world, count=12, **job)
    high = wide(world, 2, priority=3000)
    world.advance(100)
    assert int(world.launched(high)[0].time) == start
    assert (world.job(low).counts.finished, len(stopped(world, low))) == (12, 2 * (start == 0))


def test_the_lowest_priority_and_the_youngest_run_go_first_and_no_more_than_are_needed():
    world = World(cores=5, **IMMEDIATE)
    jobs = [wide(world, 1, 99, priority=priority) for priority in (1000, 1000, 0, 1500)]
    wide(world, 3, priority=3000)
    assert shares(world, *jobs) == [1, 0, 0, 1]


def test_nothing_is_stopped_unless_that_is_enough():
    world = World(cores=4, **IMMEDIATE)
    low, _ = wide(world, 2, 99, priority=0), wide(world, 2, 99, priority=4000)
    wide(world, 3)
    assert shares(world, low) == [2]


def test_a_sweep_grows_by_preemption_in_one_step_unless_that_is_switched_off():
    for enabled, expected in ((True, [0, 4]), (False, [3, 1])):
        world = World(cores=4, grow_by_preemption=enabled, **IMMEDIATE)
        low = world.submit(TaskSpec("sleep 9 ignore", sweep=Sweep(1, 99)))
        high = sweep(world, priority=3000)
        world.advance(1.5)
        assert shares(world, low, high) == expected


def test_preemption_uses_up_a_tasks_retries_and_skips_node_release():
    world = World(cores=1, task_retry_count=1, **IMMEDIATE)
    low = world.submit("sleep 99", TaskSpec("true", name="release", type=TaskType.NODE_RELEASE))
    for _ in range(2):
        wide(world, 1, 1, priority=3000)
        world.advance(2)
    assert "preempted by job 3. TaskRetryCount is used up" in world.subtasks(low)[0].error_message
    assert [launch.order.retries.get(1) and 1 for launch in world.launched(low)] == [None, 1]


def test_a_whole_job_is_requeued_within_job_retry_count():
    world = World(cores=4, preempt_tasks=False, job_retry_count=1, **IMMEDIATE)
    low = sweep(world, 99)
    wide(world, 1, 1, priority=3000)
    assert (stopped(world, low), world.job(low).restarts) == ([1, 2, 3, 4], 1)
    world.advance(2)
    wide(world, 1, 1, priority=3000)
    assert world.job(low).error_message == "It was preempted by job 3. JobRetryCount is used up."


def test_work_that_cannot_be_run_again_is_stopped_last():
    world = World(cores=2, **IMMEDIATE)
    again, once = wide(world, 1, 99), world.submit(TaskSpec("sleep 99", rerunnable=False))
    wide(world, 1, priority=3000)
    assert shares(world, once, again) == [1, 0]
    wide(world, 1, priority=3000)
    assert "not rerunnable" in world.subtasks(once)[0].error_message


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"bias": Bias.NONE}, [12, 12]), ({}, [8, 16]), ({"bias": Bias.HIGH}, [3, 21]), ({"bias_level": 3}, [7, 17])],
)
@pytest.mark.parametrize("manner", [Preemption.GRACEFUL, Preemption.IMMEDIATE])
def test_balanced_mode_shares_by_priority(settings, expected, manner):
    world = World(3, cores=8, mode=Mode.BALANCED, balanced_preemption=manner, **settings)
    jobs = sweep(world, 20), sweep(world, 20, priority=3000)
    world.advance(1 if manner is Preemption.IMMEDIATE else 25)
    assert shares(world, *jobs) == expected
    before = len(world.launches)
    world.advance(200)
    assert (shares(world, *jobs), len(world.launches) - before) == (expected, 240)


def test_balanced_mode_starts_any_job_at_its_minimum_and_passes_on_what_is_not_wanted():
    world = World(cores=8, mode=Mode.BALANCED)
    high, modest = sweep(world, 99, priority=4000), sweep(world, 99, priority=4000, resources=Resources(max=2))
    low = wide(world, 3, 99, priority=0)
    world.advance(15)
    assert shares(world, high, modest, low) == [3, 2, 3]


def test_rebalancing_never_fails_a_task():
    world = World(cores=4, mode=Mode.BALANCED)
    first = world.submit(TaskSpec("sleep 10", sweep=Sweep(1, 20), rerunnable=False))
    second = sweep(world)
    world.advance(15)
    assert (shares(world, first, second), world.job(first).counts.failed) == ([2, 2], 0)


def test_a_growing_job_prepares_each_new_node_and_a_shrinking_one_releases_it():
    world = World(2, mode=Mode.BALANCED, balanced_preemption=Preemption.GRACEFUL)
    node_tasks = [TaskSpec("true", name=kind, type=kind) for kind in (TaskType.NODE_PREP, TaskType.NODE_RELEASE)]
    job = sweep(world, 1, 1000, *node_tasks)
    wide(world, 2, 5, exclusive=True)
    world.advance(20)
    assert [launch.name for launch in world.launched(job) if launch.name] == [
        *["NodePrep"] * 2,
        "NodeRelease",
        "NodePrep",
    ]


@pytest.mark.parametrize("settings", [{}, IMMEDIATE])
def test_a_pool_lends_its_share_and_takes_it_back_from_any_priority(settings):
    world = World(2, cores=4, pools_enabled=True, pools={"Physics": 3, "Art": 1}, **settings)
    art = sweep(world, pool="art", priority=4000)
    assert shares(world, art) == [8]
    physics = sweep(world, pool="Physics", priority=0)
    for _ in range(5):
        world.advance(11)
        assert shares(world, art, physics) == [2, 6]
    world.cancel(physics)
    assert shares(world, art) == [8]


def test_a_small_job_does_not_use_its_pool_to_pass_a_large_one_that_would_preempt_it():
    world = World(cores=4, pools_enabled=True, pools={"a": 1, "b": 1}, **IMMEDIATE)
    small = wide(world, 1, 50, pool="a")
    large = wide(world, 4, pool="a", priority=3000)
    world.advance(100)
    assert (len(world.launched(small)), len(world.launched(large))) == (2, 1)


def test_licences_are_counted_and_a_job_that_lacks_them_blocks_only_their_users():
    world = World(cores=8, licenses={"Matlab": 3})
    first, big = (wide(world, 1, licenses=(f"matlab:{count}",)) for count in (2, 3))
    small, other = wide(world, 1, licenses=("MATLAB:1",)), wide(world, 1, licenses=("unlisted:9",))
    assert shares(world, first, big, small, other) == [1, 0, 0, 1]
    assert world.why(big).startswith("It needs 3 matlab licences; of 3, 2 are in use.")
    world.kill_head()
    world.start_head()
    world.advance(30)
    assert [int(world.launched(job)[0].time) for job in (big, small)] == [10, 20]
    assert "more matlab licences" in world.job(wide(world, 1, licenses=("matlab:4",))).error_message


def test_a_licence_for_each_unit_caps_a_sweep():
    world = World(cores=8, licenses={"solver": 3})
    assert shares(world, sweep(world, licenses=("solver:*",)), sweep(world)) == [3, 5]


@pytest.mark.parametrize("cores", [1, 4])
def test_a_million_step_sweep_does_not_starve_a_colleague(cores):
    world = World(cores=4, fair_share=True)
    sweep(world, 1, 1_000_000)
    world.advance(5)
    colleague = wide(world, cores, 1, user="bob")
    world.advance(3)
    assert world.job(colleague).state == "Finished"


def test_two_users_sweeps_settle_at_equal_shares_and_past_use_fades():
    world = World(cores=8, fair_share=True, fair_share_days=0.05)
    ann = sweep(world, 200)
    world.advance(2900)
    world.kill_head()
    world.start_head()
    bob = sweep(world, 200, user="bob")
    world.advance(1000)
    assert world.cores_of(bob) >= 7
    world.advance(9000)
    done = [world.job(job).counts.finished for job in (ann, bob)]
    world.advance(10_000)
    assert [
        world.job(job).counts.finished - before for job, before in zip((ann, bob), done, strict=True)
    ] == pytest.approx([200, 200], abs=10)


def test_priority_outranks_fair_share():
    world = World(cores=2, fair_share=True)
    ann = sweep(world, 1, priority=2001)
    bob = sweep(world, 1, user="bob")
    world.advance(100)
    assert shares(world, ann, bob) == [2, 0]


@pytest.mark.parametrize(("settings", "job"), [({}, {"priority": 3000}), ({"fair_share": True}, {"user": "bob"})])
def test_idle_cores_of_a_minimum_go_to_a_preemptor_without_waiting_for_a_run_to_end(settings, job):
    world = World(cores=4, **settings)
    holder = world.submit(TaskSpec("sleep 9999"), resources=Resources(4, 4))
    world.advance(10)
    assert world.cores_of(holder) == 4
    preemptor = wide(world, 3, **job)
    world.advance(1)
    assert shares(world, holder, preemptor) == [1, 3]

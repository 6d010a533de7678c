"""How tasks and jobs end, on the pure core with a simulated clock."""

from datetime import UTC, datetime

import pytest

from packhorse import InvalidRequest, JobState, Resources, Sweep, TaskSpec, TaskState, Unit, WrongState
from packhorse.model.api import Counts, JobStop, TaskAction
from packhorse.scheduler import events
from tests.support.world import World


def states(world, job):
    return [task.state for task in world.tasks(job)]


@pytest.mark.parametrize(
    ("exit_code", "job_codes", "task_codes", "state"),
    [
        (0, "", "", "Finished"),
        (3, "", "", "Failed"),
        (3, "0,3..5", "", "Finished"),
        (0, "3", "", "Failed"),
        (3, "3", "4", "Failed"),
        (4, "3", "4..max", "Finished"),
    ],
)
def test_the_tasks_valid_exit_codes_replace_the_jobs(exit_code, job_codes, task_codes, state):
    world = World()
    job = world.submit(TaskSpec(f"exit {exit_code}", valid_exit_codes=task_codes), valid_exit_codes=job_codes)
    assert world.job(job).state == state


def test_other_tasks_still_run_after_a_failure_and_the_job_fails_at_the_end():
    world = World()
    job = world.submit("exit 1", "sleep 5")
    assert (world.job(job).state, states(world, job)) == ("Running", ["Failed", "Running"])
    world.advance(6)
    assert (world.job(job).state, states(world, job)) == ("Failed", ["Failed", "Finished"])


def test_fail_on_task_failure_stops_the_rest():
    world = World()
    job = world.submit("sleep 1 exit 1", "sleep 99", "true", fail_on_task_failure=True)
    world.advance(2)
    assert (world.job(job).state, states(world, job)) == ("Failed", ["Failed", "Failed", "Canceled"])


def test_fail_job_on_failure_applies_to_its_own_task_only():
    world = World(cores=3)
    job = world.submit("exit 1", TaskSpec("sleep 5 exit 1", fail_job_on_failure=True), "sleep 99")
    assert world.job(job).state == "Running"
    world.advance(6)
    assert world.job(job).state == "Failed"
    assert "Task 1.2 failed" in world.job(job).error_message


@pytest.mark.parametrize(
    ("fields", "failed"),
    [
        ({"fail_job_on_failure_count": 7}, 7),
        ({"fail_job_on_failure": True}, 1),
        ({"fail_job_on_failure_count": 7, "fail_job_on_failure": False}, 50),
        ({"fail_job_on_failure_count": 51}, 50),
    ],
)
def test_a_sweep_stops_at_its_failure_count(fields, failed):
    world = World(cores=1)
    job = world.submit(TaskSpec("exit 1", sweep=Sweep(1, 50), **fields))
    world.advance(5)
    assert world.job(job).counts == Counts(failed=failed, canceled=50 - failed)
    assert len(world.launches) == failed


def test_a_bad_exit_code_is_retried_up_to_the_limit_and_each_retry_knows_the_last_code():
    world = World()
    job = world.submit("exit 9", retries=2)
    retries = [launch.order.retries.get(1) for launch in world.launches]
    assert [retry and (retry.count, retry.exit_code) for retry in retries] == [None, (1, 9), (2, 9)]
    assert world.job(job).state == "Failed"


def test_a_task_that_is_not_rerunnable_is_neither_retried_nor_requeued():
    world = World()
    job = world.submit(TaskSpec("exit 9", rerunnable=False), retries=2)
    with pytest.raises(WrongState, match="nothing to run again"):
        world.do(events.RequeueJob, job)
    assert len(world.launches) == 1


def test_a_dependent_waits_for_every_task_of_that_name_even_if_one_fails():
    world = World(cores=4)
    tasks = TaskSpec("true", depends_on=("a",)), TaskSpec("exit 1", name="a"), TaskSpec("sleep 5", name="a")
    job = world.submit(*tasks, fail_dependent_tasks=False)
    assert states(world, job) == ["Queued", "Failed", "Running"]
    world.advance(6)
    assert states(world, job) == ["Finished", "Failed", "Finished"]


def test_by_default_a_failure_fails_the_whole_chain_and_a_requeue_runs_it():
    world = World(nodes=2, cores=1)
    chain = [TaskSpec("true", name=f"t{n}", depends_on=(f"t{n - 1}",)) for n in range(1, 1200)]
    job = world.submit(TaskSpec("exit 1 on n1", name="t0"), *chain)
    assert world.job(job).counts == Counts(failed=1200)
    assert len(world.launches) == 1
    world.modify(job, excluded_nodes=["n1"])
    world.do(events.RequeueJob, job)
    assert world.job(job).counts.failed == 0
    assert world.job(job).counts.finished > 1


@pytest.mark.parametrize(
    ("tasks", "job", "cause"),
    [
        ([TaskSpec("x", depends_on=("bulid",)), TaskSpec("x", name="build")], {}, "Did you mean build?"),
        ([TaskSpec("x", name="a", depends_on=("b",)), TaskSpec("x", name="b", depends_on=("a",))], {}, "circle"),
        ([], {}, "no task to run"),
        (["x"], {"resources": Resources(5, 5)}, "needs 5 cores, and the nodes that it may use have 4"),
        (["x"], {"resources": Resources(3, 3), "single_node": True}, "3 cores on one node"),
        (["x"], {"requested_nodes": ("n9",)}, "no node n9"),
        ([TaskSpec("x", resources=Resources(1, 1, Unit.NODE))], {"resources": Resources(1, 2)}, "counts in nodes"),
        ([TaskSpec("x", resources=Resources(2, 2))], {"resources": Resources(1, 4)}, "job's minimum"),
        ([TaskSpec("x", resources=Resources(1, 3))], {"resources": Resources(1, 2)}, "job's maximum"),
        ([TaskSpec("x", required_nodes=("n1",))], {"requested_nodes": ("n2",)}, "requires n1, which is not requested"),
    ],
)
def test_a_job_that_fails_validation_keeps_its_id_and_says_why(tasks, job, cause):
    world = World(nodes=2)
    info = world.job(world.submit(*tasks, **job))
    assert info.state == "Failed"
    assert cause in info.error_message
    assert not world.launches


def test_a_child_runs_only_when_its_parent_has_finished():
    world = World(nodes=2, cores=1)
    parent = world.submit("sleep 5 exit 1 on n1")
    child = world.submit("true", parent_jobs=(parent,))
    assert world.why(child) == "It waits for its parent job 1 to finish."
    world.advance(60)
    assert world.job(child).state == "Queued"
    assert "failed or was canceled" in world.why(child)
    world.modify(parent, excluded_nodes=["n1"])
    world.do(events.RequeueJob, parent)
    world.advance(6)
    assert world.job(child).state == "Finished"


def test_a_child_is_canceled_when_its_failed_parent_is_purged():
    world = World()
    parent = world.submit("exit 1")
    child = world.submit("true", parent_jobs=(parent,))
    world.ask(events.PurgeJobs([parent]))
    assert world.job(child).state == "Canceled"
    with pytest.raises(InvalidRequest, match="does not exist"):
        world.submit("true", parent_jobs=(parent,))


def test_a_task_over_its_run_time_fails_and_a_job_over_its_own_is_canceled():
    world = World()
    by_task, by_job = world.submit(TaskSpec("sleep 99", runtime=10)), world.submit("sleep 99", runtime=20)
    world.advance(9)
    assert (world.job(by_task).state, world.job(by_job).state) == ("Running", "Running")
    world.advance(12)
    assert (world.job(by_task).state, world.job(by_job).state) == ("Failed", "Canceled")
    assert states(world, by_job) == ["Failed"]


@pytest.mark.parametrize("step", [3600, -3600])
def test_a_step_of_the_wall_clock_moves_no_limit(step):
    world = World()
    job = world.submit("sleep 9999", runtime=600)
    world.wall_offset += step
    world.advance(599)
    assert world.job(job).state == "Running"
    world.advance(2)
    assert world.job(job).state == "Canceled"


def test_a_run_time_limit_keeps_counting_across_a_restart_of_the_head():
    world = World()
    job = world.submit("sleep 9999", runtime=600)
    world.advance(300)
    world.kill_head()
    world.advance(200)
    world.start_head()
    world.advance(99)
    assert (world.job(job).state, len(world.launches)) == ("Running", 1)
    world.advance(2)
    assert world.job(job).state == "Canceled"


def test_run_until_canceled_keeps_its_minimum_and_takes_new_tasks():
    world = World(cores=4)
    job = world.submit(run_until_canceled=True, resources=Resources(2, 4))
    world.do(events.AddTask, job, TaskSpec("true"))
    world.advance(100)
    assert (world.job(job).state, world.cores_of(job), states(world, job)) == ("Running", 2, ["Finished"])
    world.modify(job, run_until_canceled=False)
    assert world.job(job).state == "Finished"


def test_a_held_job_starts_at_its_time_and_blocks_nobody():
    world = World(cores=1)
    held = world.submit("true", hold_until=datetime.fromtimestamp(world.wall_offset + 500, UTC))
    assert world.job(world.submit("true")).state == "Finished"
    world.advance(499)
    assert world.why(held).startswith("It is held until")
    world.advance(2)
    assert world.job(held).state == "Finished"


def test_progress_follows_the_tasks_until_it_is_set():
    world = World(cores=1)
    job = world.submit(TaskSpec("sleep 10", sweep=Sweep(1, 4)))
    world.advance(11)
    assert world.job(job).progress == 25
    world.modify(job, progress=7)
    world.advance(40)
    assert (world.job(job).state, world.job(job).progress) == ("Finished", 7)


def test_a_property_changes_only_while_its_row_allows():
    world = World()
    job = world.submit("sleep 9")
    world.modify(job, name="renamed", env={"A": "1"})
    with pytest.raises(WrongState, match="IsExclusive cannot change while job 1 is Running"):
        world.modify(job, exclusive=True)
    world.advance(10)
    world.modify(job, progress_message="done")
    with pytest.raises(WrongState):
        world.modify(job, name="late")
    assert (world.job(job).spec.name, world.job(job).spec.progress_message) == ("renamed", "done")


def test_requeue_runs_only_what_did_not_finish_and_leaves_what_the_user_withdrew():
    world = World(cores=1)
    job = world.submit(TaskSpec("sleep 1 exit 1 if 2", sweep=Sweep(1, 5)), "true", "true")
    world.do(events.StopTask, job, 2, TaskState.CANCELED, TaskAction())
    world.do(events.StopTask, job, 1, TaskState.CANCELED, TaskAction(subtask=5))
    world.advance(2.4)
    world.cancel(job)
    before = len(world.launches)
    world.do(events.RequeueJob, job)
    world.advance(10)
    assert [launch.subtask[1:] for launch in world.launches[before:]] == [(1, 2), (1, 3), (1, 4), (3, 1)]
    assert states(world, job) == ["Failed", "Canceled", "Finished"]


def test_a_requeued_job_goes_first_among_its_priority():
    world = World(cores=1)
    blocker, waiting = world.submit("sleep 5"), world.submit("sleep 5")
    world.cancel(late := world.submit("sleep 5"))
    world.do(events.RequeueJob, late)
    world.advance(20)
    assert [launch.order.job_id for launch in world.launches] == [blocker, late, waiting]


def test_cancel_waits_out_the_grace_period_and_force_cuts_it_short():
    world = World(grace_period=15)
    polite, forced = world.submit("sleep 99 ignore"), world.submit("sleep 99 ignore")
    world.cancel(polite)
    world.cancel(forced)
    world.cancel(forced, force=True)
    assert (world.job(polite).state, world.cores_of(polite), world.job(forced).state) == ("Canceling", 1, "Canceled")
    world.advance(15)
    assert (world.job(polite).state, world.cores_of(polite)) == ("Canceled", 0)


def test_a_graceful_cancel_lets_runs_end_and_starts_no_more():
    world = World()
    job = world.submit(TaskSpec("sleep 10", sweep=Sweep(1, 9)))
    world.cancel(job, graceful=True)
    world.advance(11)
    assert (world.job(job).state, world.job(job).counts) == ("Canceled", Counts(finished=2, canceled=7))


def test_finish_counts_the_job_and_its_running_tasks_as_finished():
    world = World(cores=1)
    job = world.submit("sleep 99", "true")
    world.do(events.StopJob, job, JobState.FINISHED, JobStop())
    assert (world.job(job).state, states(world, job)) == ("Finished", ["Finished", "Canceled"])
    with pytest.raises(WrongState):
        world.do(events.AddTask, job, TaskSpec("true"))

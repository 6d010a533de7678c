"""Holds, suspension, signals and the options that bear on when a job starts."""

from datetime import UTC, datetime

import pytest

from packhorse import InvalidRequest, TaskSpec, WrongState
from packhorse.model import api
from packhorse.model.errors import NotAllowed
from packhorse.model.reasons import EndCause
from packhorse.model.spec.signals import NUMBERS, Reach, WarningSignal
from packhorse.model.spec.states import Hold
from packhorse.model.spec.systems import System
from packhorse.scheduler import events
from packhorse.slurm.jobs import state_name
from packhorse.store import schema
from tests.core.test_reservations import reserve
from tests.support.work import IMMEDIATE, sweep, wide
from tests.support.world import USER, World

USR1, TERM = NUMBERS["USR1"], NUMBERS["TERM"]


def restart(world):
    world.kill_head()
    world.start_head()
    for node in world.nodes.values():
        node.kill_manager()
        node.start_manager()
    world.advance(0.2)


def in_seconds(world, seconds):
    return datetime.fromtimestamp(world.now + world.wall_offset + seconds, UTC)


def signals(world, job):
    """When each of the job's processes got which signal, in the order of their starts."""
    return [[(round(time), number) for time, number, _ in launch.signals] for launch in world.launched(job)]


def slurm_state(world, job_id):
    job = world.job(job_id)
    return state_name(job.state, job.end_cause, job.exit_status, suspended=job.suspended)


def with_step(world, **job):
    job = world.submit("sleep 1000", **job)
    step = world.do(events.CreateStep, job, api.NewStep(program=api.Program(arguments=["sleep 1000"]), tasks=1))
    world.do(events.StartStep, job, step.step_id)
    return job


def test_a_held_job_waits_through_a_restart_and_keeps_nobody_else_waiting():
    world = World(cores=1)
    held = world.ask(events.CreateJob(USER, api.NewJob(tasks=[TaskSpec("true")], hold=True))).job_id
    other = world.submit("true")
    restart(world)
    assert (world.job(other).state, world.job(held).state) == ("Finished", "Queued")
    assert "It is held." in world.why(held)
    world.do(events.LiftHold, held, False)
    assert world.job(held).state == "Finished"


def test_an_owner_cannot_get_round_an_operators_hold():
    world = World()
    job = world.submit("sleep 100")
    world.do(events.HoldJob, job, Hold.OPERATOR)
    world.do(events.HoldJob, job, Hold.USER)
    world.cancel(job)
    world.do(events.RequeueJob, job, Hold.USER)
    with pytest.raises(NotAllowed, match="only an operator"):
        world.do(events.LiftHold, job, False)
    assert len(world.launched(job)) == 1
    world.do(events.LiftHold, job, True)
    assert len(world.launched(job)) == 2


def test_a_hold_lets_the_runs_of_a_sweep_end_and_starts_no_more():
    world = World()
    job = sweep(world, 10, 6)
    world.do(events.HoldJob, job, Hold.USER)
    world.advance(100)
    assert world.job(job).counts == api.Counts(queued=4, finished=2)
    assert not world.cores_of(job)


def test_a_suspension_stops_the_clock_and_outlasts_both_daemons():
    world = World(inactive_limit=20)
    job = with_step(world, runtime=100)
    world.advance(15)
    world.do(events.SuspendJob, job)
    world.advance(500)
    restart(world)
    world.advance(500)
    assert slurm_state(world, job) == "SUSPENDED"
    assert [runner.frozen_at is not None for runner in world.nodes["n1"].runners.values()] == [True, True]
    world.do(events.ResumeJob, job)
    restart(world)
    world.advance(84)
    assert slurm_state(world, job) == "RUNNING"
    world.advance(2)
    assert slurm_state(world, job) == "TIMEOUT"


def test_a_suspended_job_can_be_canceled_and_one_that_is_requeued_is_held():
    world = World(cores=3)
    canceled, drained, requeued = jobs = [world.submit("sleep 10") for _ in range(3)]
    for job in jobs:
        world.do(events.SuspendJob, job)
    world.cancel(canceled)
    world.cancel(drained, graceful=True)
    world.do(events.RequeueJob, requeued)
    world.advance(20)
    assert [slurm_state(world, job) for job in jobs] == ["CANCELLED", "CANCELLED", "PENDING"]
    assert world.job(requeued).hold is Hold.OPERATOR
    with pytest.raises(WrongState, match="It is held"):
        world.do(events.ResumeJob, requeued)


def test_what_starts_after_its_prolog_in_a_suspended_job_is_frozen_at_once():
    world = World(prolog=("sleep 2",))
    job = world.submit("sleep 5")
    world.do(events.SuspendJob, job)
    world.advance(60)
    assert slurm_state(world, job) == "SUSPENDED"
    world.do(events.ResumeJob, job)
    world.advance(6)
    assert slurm_state(world, job) == "COMPLETED"


@pytest.mark.parametrize(
    ("number", "reach", "command", "step"),
    [
        (USR1, Reach.STEPS, [], [True]),
        (USR1, Reach.COMMAND, [False], []),
        (TERM, Reach.ALL, [True], [True]),
        (USR1, Reach.ALL, [True], []),  # Its srun passes this one on.
    ],
)
def test_a_signal_reaches_the_processes_that_it_is_for_once(number, reach, command, step):
    world = World()
    job = with_step(world)
    world.do(events.SignalJob, job, api.JobSignal(signal=number, reach=reach))
    restart(world)
    world.advance(60)
    assert [[whole for *_, whole in launch.signals] for launch in world.launched(job)] == [command, step]


def test_work_that_cannot_take_a_signal_or_a_suspension_says_so():
    world = World(cores=1)
    world.add_node("w1", 1, system=System.WINDOWS)
    old, windows = world.submit("sleep 9"), world.submit("sleep 9", node_groups=("WindowsNodes",))
    world.read(
        lambda store: store.execute(schema.leases.update().where(schema.leases.c.job_id == old), {"signals": None})
    )
    restart(world)
    for job, cause in ((old, "before Packhorse was upgraded"), (windows, "w1, a Windows node")):
        with pytest.raises(WrongState, match=cause):
            world.do(events.SuspendJob, job)
        with pytest.raises(WrongState, match=cause):
            world.do(events.SignalJob, job, api.JobSignal(signal=USR1))
    world.advance(10)
    assert [world.job(job).state for job in (old, windows)] == ["Finished", "Finished"]


def test_the_warning_comes_once_for_each_time_limit():
    world = World()
    job = world.submit("sleep 1000", runtime=100, warning_signal=WarningSignal(USR1, 30))
    early = world.submit("sleep 1000", runtime=80, warning_signal=WarningSignal(USR1, 90))
    world.advance(75)
    restart(world)
    world.modify(job, name="The same limit")
    world.modify(job, runtime=200)
    world.advance(100)
    world.do(events.RequeueJob, job)
    world.advance(300)
    assert signals(world, job) == [[(70, USR1), (170, USR1)], [(345, USR1)]]
    assert signals(world, early) == [[(30, USR1)]]


@pytest.mark.parametrize("by_task", [True, False])
def test_a_job_is_warned_of_its_preemption_and_has_the_grace_period_to_save_its_state(by_task):
    world = World(**IMMEDIATE | {"grace_period": 10}, preempt_tasks=by_task)
    job = wide(world, 2, 100, warning_signal=WarningSignal(USR1, 3600))
    urgent = wide(world, 2, 1, priority=3000)
    world.advance(20)
    assert signals(world, job) == [[(0, USR1)], []]
    assert round(world.launched(urgent)[0].time) == 10


def test_a_job_that_requeues_itself_runs_again_although_it_exits_before_the_order_arrives():
    world = World()
    job = world.submit("sleep 5")
    world.advance(4)
    world.nodes["n1"].cut_off = True
    world.do(events.RequeueJob, job, None, True)
    world.advance(2)
    world.nodes["n1"].cut_off = False
    world.advance(100)
    assert (world.job(job).state, len(world.launched(job))) == ("Finished", 2)


def test_a_job_of_one_run_ends_for_the_cause_that_the_run_did():
    world = World(**IMMEDIATE, cores=1)
    once = TaskSpec("sleep 100", rerunnable=False)
    preempted, lost = world.submit(once), world.submit(once, priority=3000)
    world.advance(2)
    world.nodes["n1"].reboot()
    world.nodes["n1"].start_manager()
    world.advance(2)
    assert [slurm_state(world, job) for job in (preempted, lost)] == ["PREEMPTED", "NODE_FAIL"]


def test_nice_and_top_order_the_queue_and_cost_other_users_nothing():
    world = World(cores=1, **IMMEDIATE)
    running, nice = world.submit("sleep 1", nice=500), world.submit("sleep 1", nice=1)
    first, bobs, second, third = (world.submit("sleep 1", user=user) for user in (USER, "bob", USER, USER))
    world.do(events.MoveJobUp, third)
    restart(world)
    world.advance(10)
    assert [launch.job_id for launch in world.launches] == [running, third, bobs, first, second, nice]


def test_a_job_is_given_up_when_it_can_no_longer_meet_its_deadline():
    world = World(cores=1)
    world.submit("sleep 200")
    late, whole, shorter, open_ended = (
        world.submit("sleep 1", deadline=in_seconds(world, 300), **limits)
        for limits in ({"runtime": 400}, {"runtime": 150}, {"runtime": 400, "min_runtime": 50}, {})
    )
    assert (world.job(late).end_cause, slurm_state(world, whole)) == (EndCause.DEADLINE, "PENDING")
    restart(world)
    world.advance(151)
    assert slurm_state(world, whole) == "DEADLINE"
    world.advance(60)
    assert [(world.job(job).state, world.job(job).spec.runtime) for job in (shorter, open_ended)] == [
        ("Finished", 100),
        ("Finished", 99),
    ]


def test_a_run_time_is_cut_to_fit_before_a_waiting_job_or_a_reservation():
    world = World(2, grace_period=5)
    wide(world, 2, 100, runtime=100)
    waiting = wide(world, 4, 10)
    too_long, fitted = (wide(world, 1, 1000, runtime=500, min_runtime=least) for least in (200, 50))
    assert world.job(fitted).spec.runtime == 99
    world.advance(200)
    assert round(world.launched(waiting)[0].time) == 100
    assert world.job(too_long).spec.runtime == 500

    world = World()
    reserve(world, 300, 900)
    assert world.job(world.submit("sleep 1000", runtime=500, min_runtime=100)).spec.runtime == 300
    with pytest.raises(InvalidRequest, match="least run time"):
        world.modify(world.submit("true", runtime=500), min_runtime=600)

from datetime import UTC, datetime

import pytest

from packhorse import InvalidRequest, TaskSpec, WrongState
from packhorse.model import api
from packhorse.scheduler import events
from tests.support.world import USER, World


def reserve(world, start, end, name="r", nodes=("n1",), users=("bob",), **more):
    start, end = (datetime.fromtimestamp(world.now + world.wall_offset + each, UTC) for each in (start, end))
    terms = api.Reservation(name=name, nodes=nodes, start_time=start, end_time=end, users=users, **more)
    return world.ask(events.Reserve(terms))


def test_others_keep_off_until_it_ends_and_its_hooks_run_once():
    world = World(reservation_prolog=("true",), reservation_epilog=("true",))
    reserve(world, 0, 100)
    job = world.submit("true")
    assert "1 node reserved (r) until" in world.why(job)
    world.kill_head()
    world.start_head()
    world.advance(99)
    assert not world.launches
    world.advance(2)
    assert world.job(job).state == "Finished"
    assert world.hooks() == ["ResvProlog @head", "ResvEpilog @head"]
    assert world.hook_runs[0].order.command.arguments == ("r",)


def test_only_work_that_is_sure_to_end_first_starts_before_it():
    world = World(cores=4)
    reserve(world, 100, 200)
    endless, long = world.submit("true"), world.submit("true", runtime=101)
    short, short_task = world.submit("true", runtime=50), world.submit(TaskSpec("true", runtime=50))
    assert [world.job(job).state for job in (endless, long, short, short_task)] == ["Queued"] * 2 + ["Finished"] * 2
    assert "before its run time is sure to end" in world.why(endless)


def test_a_job_that_names_it_waits_for_it_and_keeps_to_its_nodes():
    world = World(2)
    reserve(world, 10, 20, nodes=("n2",), users=(USER,))
    job = world.submit("true", reservation="r")
    assert "begins at" in world.why(job)
    world.advance(11)
    assert [launch.node for launch in world.launches] == ["n2"]


@pytest.mark.parametrize(("maintenance", "state"), [(False, "Finished"), (True, "Queued")])
def test_its_users_other_jobs_may_use_it_unless_it_is_for_maintenance(maintenance, state):
    world = World()
    reserve(world, 0, 20, users=(USER,), maintenance=maintenance)
    assert world.job(world.submit("true")).state == state


def test_running_work_goes_on_and_is_named_and_a_job_that_missed_it_is_canceled():
    world = World(cores=1)
    running = world.submit("sleep 30")
    assert reserve(world, 0, 20).notes[0].endswith(": 1.")
    world.ask(events.Unreserve("r"))
    reserve(world, 0, 20, users=(USER,))
    late = world.submit("true", reservation="r")
    world.advance(31)
    assert (world.job(running).state, world.job(late).state) == ("Finished", "Canceled")


def test_refusals():
    world = World()
    reserve(world, 10, 20)
    with pytest.raises(WrongState, match="holds n1"):
        reserve(world, 15, 30, name="other")
    with pytest.raises(InvalidRequest, match="in the future"):
        reserve(world, -20, -10, name="past")
    with pytest.raises(InvalidRequest, match="not for ann"):
        world.submit("true", reservation="r")
    with pytest.raises(InvalidRequest, match="no reservation"):
        world.submit("true", reservation="typo")


def test_a_job_cannot_raise_its_run_time_into_it():
    world = World()
    reserve(world, 100, 200)
    job = world.submit("sleep 999", runtime=50)
    world.modify(job, runtime=90)
    with pytest.raises(WrongState, match="reservation r"):
        world.modify(job, runtime=None)

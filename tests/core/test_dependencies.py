"""Choices among parents, delays, counterparts in arrays, and parents that can no longer be satisfied."""

import pytest

from packhorse import InvalidRequest, JobSpec, TaskSpec
from packhorse.model import api
from packhorse.model.arrays import IndexRange
from packhorse.model.reasons import EndCause
from packhorse.model.spec.states import Condition, Occasion
from packhorse.scheduler import events
from packhorse.store import schema
from tests.core.test_job_controls import restart
from tests.support.world import USER, World


def array(world, command, first, last, limit=None, **job):
    """Returns the id of each element, by index."""
    shape = api.Array(indices=[IndexRange(first, last)], limit=limit)
    receipt = world.ask(events.CreateJob(USER, api.NewJob(spec=JobSpec(**job), tasks=[TaskSpec(command)], array=shape)))
    world.advance(0.05)
    return dict(enumerate(range(receipt.job_id, receipt.array_id + 1), first))


def began(world, job):
    return [round(launch.time) for launch in world.launched(job)]


def after(*parents, **delays):
    return {"parent_jobs": parents, "parent_conditions": dict.fromkeys(parents, Condition.STARTED), **delays}


def test_one_parent_of_a_choice_is_enough():
    world = World(cores=8)
    parents = tuple(map(world.submit, ("sleep 5 exit 1", "sleep 10", "sleep 20")))
    child = world.submit("true", parent_jobs=parents, any_parent=True, cancel_if_hopeless=True)
    world.advance(6)
    restart(world)
    assert world.why(child).endswith("parent job 3 to finish. One of these is enough.")
    world.advance(6)
    assert began(world, child) == [10]
    assert world.launched(world.submit("true", parent_jobs=parents, any_parent=True))


def test_a_delay_counts_from_the_start_of_its_parent():
    world = World(cores=8)
    early, gate = world.submit("sleep 500"), world.submit("sleep 100")
    late = world.submit("sleep 500", parent_jobs=(gate,))
    world.advance(50)
    both = world.submit("true", **after(early, late, parent_delays={early: 120, late: 60}))
    either = world.submit("true", **after(early, late, parent_delays={early: 120, late: 60}), any_parent=True)
    sooner = world.submit("true", **after(early, late, parent_delays={early: 120}), any_parent=True)
    world.advance(60)
    restart(world)
    assert "the delay after that ends at" in world.why(both)
    world.advance(100)
    assert [began(world, job) for job in (both, either, sooner)] == [[160], [120], [100]]


def test_a_job_whose_parents_can_no_longer_let_it_run_is_canceled_or_mailed_about_if_it_asks():
    world = World(cores=8, mail_enabled=True, mail_server="mail")
    parent, elements = world.submit("sleep 5 exit 1"), array(world, "sleep 50", 1, 3)
    kept = world.submit("true", parent_jobs=(parent,), notify_on=(Occasion.INVALID_DEPENDENCY,))
    child = world.submit("true", parent_jobs=(parent,), cancel_if_hopeless=True)
    grandchild = world.submit("true", parent_jobs=(child,), cancel_if_hopeless=True)
    of_array = world.submit("true", parent_arrays={elements[3]: Condition.FINISHED}, cancel_if_hopeless=True)
    world.cancel(elements[1])
    world.advance(6)
    restart(world)
    too_late = world.submit("true", parent_jobs=(parent,), cancel_if_hopeless=True)
    assert {world.job(job).end_cause for job in (child, grandchild, of_array, too_late)} == {EndCause.DEPENDENCY}
    assert world.job(kept).state == "Queued"
    assert [row.job_id for row in world.read(lambda store: store.execute(schema.notices.select()).all())] == [kept]


@pytest.mark.parametrize("submitted_at", [0, 25, 100])
def test_each_element_follows_its_counterpart_whenever_it_is_submitted(submitted_at, each_database):
    world = World(cores=8)
    first = array(world, "sleep 10", 1, 5, limit=1)
    world.cancel(first[4])
    world.advance(submitted_at)
    second = array(world, "true", 0, 5, parent_arrays={first[5]: Condition.CORRESPONDING}, cancel_if_hopeless=True)
    world.advance(7)
    restart(world)
    world.advance(100)
    starts = {index: began(world, job) for index, job in second.items()}
    expected = {index: [max(end, submitted_at)] for index, end in ((1, 10), (2, 20), (3, 30), (5, 40))}
    assert starts == {0: [], 4: [], **expected}
    assert [world.job(second[index]).end_cause for index in (0, 4)] == [EndCause.DEPENDENCY] * 2


def test_elements_that_wait_for_counterparts_stay_one_record():
    world = World()
    first = array(world, "sleep 10", 1, 100_000, limit=1)
    array(world, "true", 1, 100_000, parent_arrays={first[100_000]: Condition.CORRESPONDING})
    world.advance(35)
    assert len(world.launches) == 4 + 3
    assert len(world.scheduler.cluster.jobs) <= 4


def test_a_queued_job_takes_other_parents_unless_they_wait_for_it():
    world = World()
    slow = world.submit("sleep 100")
    child = world.submit("true", parent_jobs=(slow,))
    grandchild = world.submit("true", parent_jobs=(child,))
    with pytest.raises(InvalidRequest, match="in a circle"):
        world.modify(child, parent_jobs=[grandchild])
    world.modify(child, parent_jobs=[])
    world.advance(1)
    assert world.job(grandchild).state == "Finished"


def test_an_arrays_limit_can_be_raised_lowered_and_lifted():
    world = World(cores=8)
    elements, running = array(world, "sleep 10", 1, 30, limit=1), []
    for limit, seconds in ((3, 1), (2, 1), (2, 10), (None, 1)):
        world.do(events.LimitArray, elements[30], limit)
        restart(world)
        world.advance(seconds)
        running.append(sum(launch.end_time is None for launch in world.launches))
    assert running == [3, 3, 2, 8]

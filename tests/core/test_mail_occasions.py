"""Which mails a job's life calls for."""

import pytest

from packhorse.model import api
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.model.spec.states import Occasion
from packhorse.scheduler import events
from packhorse.store import outbox
from tests.support.world import USER, World

REMINDERS = Occasion.TIME_LIMIT_50, Occasion.TIME_LIMIT_80, Occasion.TIME_LIMIT_90


@pytest.fixture
def world():
    return World(mail_enabled=True, mail_server="mail.lab.test")


def subjects(world):
    return [each.notice.subject for each in world.read(outbox.unsent, 0, 100)]


def submit_array(world, command, *occasions, **spec):
    spec = JobSpec(notify_on=occasions, **spec)
    world.ask(events.CreateJob(USER, api.NewJob(spec=spec, tasks=[TaskSpec(command)], array=api.Array(indices=[4, 5]))))
    world.advance(10)


def test_only_a_bad_end_that_nobody_asked_for_is_a_failure(world):
    world.submit("true", notify_on=(Occasion.FAILURE,))
    world.submit("exit 1", notify_on=(Occasion.FAILURE,))
    world.submit("sleep 99", notify_on=(Occasion.FAILURE,), runtime=20)
    canceled = world.submit("sleep 99", notify_on=(Occasion.FAILURE,))
    world.advance(5)
    world.cancel(canceled)
    world.advance(60)
    assert subjects(world) == ["Job 2 is Failed", "Job 3 is Canceled"]


def test_each_share_of_the_run_time_is_told_once_whatever_the_head_does(world):
    world.submit("sleep 999", notify_on=(*REMINDERS, Occasion.TIME_LIMIT), notify_on_completion=True, runtime=100)
    world.advance(49)
    assert subjects(world) == []
    world.advance(2)
    world.kill_head()
    world.start_head()
    world.advance(10)
    world.kill_head()
    world.advance(31)
    world.start_head()
    world.advance(60)
    news = ["has used 50% of its run time", "has used 90% of its run time", "has reached its time limit"]
    assert subjects(world) == [f"Job 1 {each}" for each in news]


def test_a_requeued_job_says_so_and_its_run_time_counts_afresh(world):
    job = world.submit("sleep 999", notify_on=(Occasion.REQUEUE, Occasion.TIME_LIMIT_50), runtime=1000)
    world.advance(510)
    world.do(events.RequeueJob, job)
    world.advance(700)
    half = "has used 50% of its run time"
    assert subjects(world) == [f"Job 1 {each}" for each in (half, "was requeued", half)]


def test_an_array_tells_of_its_failures_once_unless_each_element_is_to(world):
    submit_array(world, "true", Occasion.FAILURE)
    submit_array(world, "exit 1", Occasion.FAILURE)
    submit_array(world, "true", Occasion.EACH_ELEMENT, notify_on_start=True, notify_on_completion=True)
    first, *rest = subjects(world)
    assert first == "Array 4 has ended, and not all of it finished"
    assert sorted(rest) == [f"Job 6_{index} {news}" for index in (4, 5) for news in ("has started", "is Finished")]


def test_a_dependency_that_can_never_be_met_is_told_once(world):
    parent = world.submit("sleep 99")
    world.submit("true", notify_on=(Occasion.INVALID_DEPENDENCY,), parent_jobs=(parent, world.submit("exit 1")))
    world.advance(5)
    world.kill_head()
    world.start_head()
    world.advance(200)
    assert subjects(world) == ["Job 3 has a dependency that can never be met"]

"""Jobs that are created together."""

from contextlib import suppress

import pytest

from packhorse import InvalidRequest, JobSpec, PackhorseError, Resources, TaskSpec
from packhorse.model import api
from packhorse.model.api.job_batches import MAX_BATCH_TASKS
from packhorse.model.errors import LimitReached
from packhorse.scheduler import events
from packhorse.scheduler.admission import submission
from packhorse.store import queries, recovery
from tests.core.test_simulation import SEEDS, calm_down, new_world, random_administration, random_job, run_dry
from tests.support.world import USER, HeadCrash, World


def new(*tasks, **job):
    return api.NewJob(spec=JobSpec(**job), tasks=list(tasks) or [TaskSpec("true")])


def create(world, *requests):
    return world.ask(events.CreateJobs(USER, list(requests))).job_ids


def traces(world):
    """What is stored of jobs, and what the scheduler remembers."""
    stored, cluster = world.read(recovery.load_cluster), world.scheduler.cluster
    counters = [(each.last_job_id, each.last_system_id, each.last_position) for each in (stored, cluster)]
    return counters, [job.id for job in world.read(queries.jobs, api.JobFilter())]


def test_they_get_ids_and_start_in_the_order_given():
    world = World(cores=1)
    parent = world.submit("true")
    ids = create(world, new(name="a"), new(name="b", parent_jobs=(parent,)), new(TaskSpec("exit 1"), name="c"))
    world.advance(1)
    jobs = [world.job(job_id) for job_id in ids]
    assert [(job.spec.name, job.state) for job in jobs] == [("a", "Finished"), ("b", "Finished"), ("c", "Failed")]
    assert ids == [2, 3, 4] == [job.id for job in sorted(jobs, key=lambda job: job.start_time)]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (new(TaskSpec("")), "number 2 in the list. A task needs a command"),
        (new(TaskSpec("true", resources=Resources(99))), "number 2 .* 99 cores"),
        (new(TaskSpec("true", depends_on=("nobody",))), "number 2 .*nobody"),
        (new(template="none"), "number 2 .* no job template"),
        (new(parent_jobs=(1,)), "number 2 .* parent job 1 does not exist"),
        (api.NewJob(tasks=[TaskSpec("true")], array=api.Array(indices=[1, 2])), "array must be submitted by itself"),
        (new(*[TaskSpec("true")] * (MAX_BATCH_TASKS - 1)), "2,000 tasks in all, and this has 2,001"),
    ],
)
def test_one_that_is_at_fault_leaves_no_trace_of_any(bad, cause):
    world = World()
    before = traces(world)
    with pytest.raises(InvalidRequest, match=cause):
        create(world, new(), bad, new())
    world.advance(1)
    assert (traces(world), world.launches) == (before, [])


def test_all_of_them_must_fit_within_the_users_limit():
    world = World(jobs_per_user=2)
    with pytest.raises(LimitReached, match="MaxJobsPerUser is 2"):
        create(world, new(), new(), new())
    assert create(world, new(), new()) == [1, 2]


def test_a_submission_filter_judges_each_afterwards_and_may_mend_one():
    world = World(submission_filter="/filter")
    answers = {1: (0, 2), 2: (0, 1, (JobSpec(), [TaskSpec("true")]))}
    world.filter = lambda question: answers.get(question.job_id, (0, 0))
    ids = create(world, new(), new(TaskSpec("true", resources=Resources(99))), new())
    world.advance(1)
    assert [world.job(job_id).state for job_id in ids] == ["Failed", "Finished", "Finished"]


def test_a_refusal_that_the_trial_missed_fails_the_commit_and_not_just_the_rest(monkeypatch):
    world, calls = World(), iter([None, None, None, InvalidRequest("Too late.")])
    check = submission.check

    def refuse_the_last(cluster, job):
        check(cluster, job)
        if refusal := next(calls):
            raise refusal

    monkeypatch.setattr(submission, "check", refuse_the_last)
    with pytest.raises(AssertionError, match="Too late"):
        create(world, new(), new())
    assert world.read(queries.jobs, api.JobFilter()) == []


@pytest.mark.parametrize("seed", range(max(1, SEEDS // 10)))
def test_random_lists_are_stored_whole_or_not_at_all_through_crashes(seed):
    world, known = new_world(seed), []
    for _ in range(25):
        with suppress(HeadCrash, PackhorseError):
            world.ask(random_administration(world))
        requests = [job.request for _ in range(3) if not (job := random_job(world, known)).request.array]
        with suppress(HeadCrash, PackhorseError):
            create(world, *requests or [new()])
        stored = sorted(job.id for job in world.read(queries.jobs, api.JobFilter()))
        assert len(stored) - len(known) in (0, len(requests) or 1)
        known = stored
        world.advance(1)
    calm_down(world)
    run_dry(world)

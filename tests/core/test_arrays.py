"""An array is one record and some ranges until its elements run."""

import os
import random
from collections import Counter
from contextlib import suppress

import pytest

from packhorse import InvalidRequest, JobSpec, TaskSpec
from packhorse.model import api
from packhorse.model.api.searches import JobSearch, TaskSearch
from packhorse.model.arrays import IndexRange
from packhorse.model.errors import LimitReached, NoSuchJob, PackhorseError
from packhorse.model.spec.states import Condition, Hold, JobState, JobType, Preemption, Syntax
from packhorse.scheduler import events
from packhorse.scheduler.admission import splitting
from packhorse.store import elements, queries, schema
from packhorse.store.history import searches
from tests.core.test_simulation import calm_down, new_world, random_fault, run_dry
from tests.support.world import USER, HeadCrash, World

MILLION = [IndexRange(0, 999_999)]
SEEDS = int(os.environ.get("PACKHORSE_TEST_SEEDS", "60"))


def submit(world, indices, *tasks, limit=None, hold=False, **job):
    specs = [TaskSpec(task, syntax=Syntax.SLURM) if isinstance(task, str) else task for task in tasks]
    request = api.NewJob(spec=JobSpec(**job), tasks=specs, hold=hold, array=api.Array(indices=indices, limit=limit))
    receipt = world.ask(events.CreateJob(USER, request))
    world.advance(0.05)
    return receipt.array_id


def cancel(world, first, last):
    event = events.StopJob(last, USER, JobState.CANCELED, api.JobStop(), elements=[(first, last)])
    return world.ask(event).elements


def rows(world, table):
    return len(world.read(lambda connection: connection.execute(table.select()).all()))


def purge(world):
    expired = world.read(queries.expired_jobs, 2**40, 1000)
    world.ask(events.PurgeJobs(expired, *world.read(elements.of_jobs, expired)))
    world.advance(0.05)


def test_a_million_elements_take_rows_only_as_they_run():
    world = World(cores=2)
    array = submit(world, MILLION, "sleep 10")
    world.kill_head()
    world.start_head()
    world.advance(15)
    assert [run.order.slurm["SLURM_ARRAY_TASK_ID"] for run in world.launches] == ["0", "1", "2", "3"]
    assert rows(world, schema.jobs) <= 7
    assert cancel(world, 100, array) == [(100, array)]
    states, counts = world.read(queries.totals)
    assert states == {"Finished": 2, "Running": 2, "Queued": 95, "Canceled": 999_901}
    assert counts == api.Counts(queued=95, running=2)
    assert rows(world, schema.jobs) <= 8


def test_an_element_without_a_row_reads_like_any_job():
    world = World(0)
    submit(world, [IndexRange(10, 50, 10), 7], *[TaskSpec("true", name=name) for name in "ab"])
    job = world.job(4)
    assert (job.id, job.element.index, job.element.array_id, job.state, job.counts.queued) == (4, 30, 6, "Queued", 2)
    assert [(task.job_id, task.spec.name) for task in world.tasks(4)] == [(4, "a"), (4, "b")]
    assert [task.job_id for task in world.read(searches.tasks, 4, TaskSearch()).tasks] == [4, 4]
    assert [run.state for run in world.subtasks(4)] == ["Queued"]
    assert world.why(4) == world.why(1) != ""
    with pytest.raises(NoSuchJob):
        world.job(7)


def test_a_request_for_the_arrays_id_is_for_its_last_element_alone():
    world = World(0)
    array = submit(world, [IndexRange(1, 9)], "true")
    world.modify(array, name="last")
    world.cancel(array)
    assert [(job.spec.name, job.state) for job in map(world.job, (8, 9))] == [("", "Queued"), ("last", "Canceled")]


def test_listings_and_searches_count_out_the_elements_in_order():
    world = World(0)
    world.submit("true", name="b")
    submit(world, [IndexRange(1, 20)], "true", name="c")
    world.submit("true", name="a")
    cancel(world, 8, 12)
    world.modify(15, name="b")
    everything = [world.job(job_id) for job_id in range(1, 23)]
    for before in (None, 22, 14, 9, 2):
        for state in ([], ["Queued"], ["Canceled"]):
            wanted = [job for job in everything if job.id < (before or 99) and (not state or job.state in state)]
            assert world.read(queries.jobs, api.JobFilter(before=before, state=state, limit=4)) == wanted[::-1][:4]
            for descending in (False, True):
                search = JobSearch(
                    before=before, state=state, sort="name", descending=descending, offset=2, limit=9, count=True
                )
                found = world.read(searches.jobs, search, None)
                by_name = sorted(wanted, key=lambda job: (job.spec.name, job.id), reverse=descending)
                assert [row.job for row in found.rows] == by_name[2:11]
                assert (found.total, found.more) == (len(wanted), len(wanted) > 11)
    folded = world.read(queries.jobs, api.JobFilter(folded=True, array=21))
    assert [[each.indices for each in job.ranges] for job in folded[:3]] == [
        [range(1, 7), range(12, 14), range(15, 21)],
        [],
        [range(7, 12)],
    ]


@pytest.mark.parametrize(
    ("canceled", "ran"),
    [
        (None, {"Started", "Ended", "Finished"}),
        ((4, 5), {"Started", "Ended", "AnyUnsuccessful"}),
        ((1, 6), {"Started", "Ended", "AnyUnsuccessful", "Unsuccessful"}),
    ],
)
def test_a_job_can_wait_for_a_whole_array(canceled, ran):
    world = World(cores=8)
    array = submit(world, [IndexRange(1, 6)], "sleep 10", limit=2, hold=True)

    def children():
        return {
            each: world.submit("true", parent_arrays={array: each}) for each in Condition if each != "Corresponding"
        }

    early = children()
    if canceled:
        cancel(world, *canceled)
    for job in world.read(queries.jobs, api.JobFilter(array=array, state=["Queued"])):
        world.do(events.LiftHold, job.id, False)
    world.kill_head()
    world.start_head()
    world.advance(40)
    late = children()
    for jobs in (early, late):
        assert {each for each, job in jobs.items() if world.job(job).state == "Finished"} == ran
    assert world.job(early["Ended"]).start_time >= max(world.job(job).end_time for job in range(1, 7))
    purge(world)
    assert {world.job(job).state for each, job in early.items() if each not in ran} == {"Canceled"}
    assert rows(world, schema.arrays) == rows(world, schema.element_ranges) == 0


def test_a_job_can_wait_for_an_element_that_has_no_row():
    world = World(cores=1)
    submit(world, MILLION, "sleep 10")
    after_any = world.submit("true", parent_jobs=(500,), parent_conditions={500: Condition.ENDED}, priority=3000)
    after_ok = world.submit("true", parent_jobs=(501,))
    cancel(world, 400, 600)
    world.advance(11)
    assert (world.job(after_any).state, world.job(after_ok).state) == ("Finished", "Queued")
    purge(world)
    assert "501 never finished" in world.job(after_ok).error_message


def test_a_held_element_leaves_its_turn_to_the_next():
    world = World(cores=8)
    submit(world, [IndexRange(1, 5)], "sleep 10", limit=1, hold=True)
    world.do(events.LiftHold, 3, False)
    assert [run.job_id for run in world.launches] == [3]


def test_an_array_counts_against_the_limit_on_a_users_jobs():
    world = World(0, jobs_per_user=10_001)
    array = submit(world, MILLION, "true", hold=True)
    world.modify(1, name="one")
    with pytest.raises(LimitReached):
        world.modify(2, name="two")
    with pytest.raises(LimitReached):
        world.submit("true")
    world.cancel(2)
    cancel(world, 3, array)
    submit(world, [IndexRange(1, 10_000)], "true")


def test_an_activation_filter_that_holds_every_element_is_shown_only_so_many(monkeypatch):
    monkeypatch.setattr(splitting, "MAX_LISTED", 5)
    world = World(activation_filter="/filter")
    world.filter = lambda question: (0.01, 3 if question.job_id <= 10**6 else 0)
    submit(world, MILLION, "true")
    other = world.submit("true")
    world.advance(5)
    assert (len(world.scheduler.cluster.jobs), world.job(other).state) == (6, "Finished")


@pytest.mark.parametrize("limit", [None, 1])
def test_an_element_that_is_moved_up_passes_its_own_array_and_no_other_user(limit):
    world = World(cores=1)
    earlier = [world.submit("sleep 1", user="bob") for _ in range(2)]
    submit(world, [IndexRange(3, 8)], "sleep 1", limit=limit)
    world.advance(2)
    later = world.submit("sleep 1", user="bob")
    world.do(events.MoveJobUp, 6)
    world.advance(20)
    order = [run.job_id for run in world.launches]
    assert [job for job in order if job != later] == [*earlier, 3, 6, 4, 5, 7, 8]
    assert limit or order[-1] == later


def test_a_requeued_element_keeps_to_a_limit_that_was_lowered_after_its_end():
    world = World(cores=8)
    array = submit(world, [IndexRange(1, 9)], "sleep 100", limit=3)
    cancel(world, 4, 4)
    world.do(events.LimitArray, array, 1)
    for job in (1, 2):
        world.cancel(job)
    world.kill_head()
    world.start_head()
    world.do(events.RequeueJob, 4)
    world.advance(5)
    assert [run.job_id for run in world.launches] == [1, 2, 3]
    assert world.job(4).element.limit == 1


def test_each_element_of_an_admin_array_runs():
    world = World()
    submit(world, [IndexRange(1, 5)], TaskSpec("true", required_nodes=("n1",)), type=JobType.ADMIN)
    world.advance(1)
    assert sorted(run.job_id for run in world.launches) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("indices", "problem"),
    [
        ([IndexRange(0, 1_000_000)], "at most 1,000,000"),
        ([IndexRange(5, 1)], "must rise"),
        ([IndexRange(0, 500_000)] * 10_000, "overlap"),
    ],
)
def test_bad_indices_are_refused(indices, problem):
    with pytest.raises(InvalidRequest, match=problem):
        submit(World(0), indices, "true")


def random_request(rng, ids):
    job = rng.choice(ids)
    spans = [(first := rng.choice(ids), first + rng.randrange(8)) for _ in range(rng.randrange(3))]
    return rng.choice(
        [
            events.StopJob(job, USER, JobState.CANCELED, api.JobStop(), elements=spans),
            events.ModifyJob(job, USER, api.JobChange(spec={"priority": rng.choice([1000, 3000])}), elements=spans),
            events.HoldJob(job, USER, Hold.USER, elements=spans),
            events.LiftHold(job, USER, False, elements=spans),
        ]
    )


def arrays_only(seed):
    """Whatever users name and however the head crashes, each index runs once, unless it was canceled first."""
    rng = random.Random(seed)
    filtered = {"submission_filter": "/filter"} if seed % 4 == 1 else {}
    world = new_world(seed, inactivity_count=1000, preemption=Preemption.NONE, **filtered)
    world.filter = lambda _: (rng.choice([0.01, 1]), 0)
    crash_rate, world.crash_rate = world.crash_rate, 0
    indices = sorted(rng.sample(range(40), 24))
    limit = rng.choice([None, 1, 3])
    array = submit(world, indices, rng.choice(["true", "sleep 0.3"]), limit=limit, runtime=rng.choice([None, 99]))
    ids, world.crash_rate = range(1, array + 1), crash_rate * 4
    child = None
    for _ in range(20):
        with suppress(HeadCrash, PackhorseError):
            child = child or world.submit("true", parent_arrays={array: Condition.ENDED})
            world.ask(random_request(rng, ids))
        if rng.random() < 0.15:
            random_fault(world, gentle=True)
        world.advance(rng.choice([0, 0.002, 0.1]))
    calm_down(world)
    for job in ids:
        if world.job(job).state == "Canceled" and not world.job(job).start_time and rng.random() < 0.3:
            child = None  # It may rightly have run already.
            world.do(events.RequeueJob, job)
        if world.job(job).hold:
            world.do(events.LiftHold, job, False)
    run_dry(world)
    jobs, runs = [world.job(job) for job in ids], [run for run in world.launches if run.job_id in ids]
    assert [job.element.index for job in jobs] == indices
    started = Counter((run.job_id, int(run.order.slurm["SLURM_ARRAY_TASK_ID"])) for run in runs)
    assert started.keys() <= set(zip(ids, indices, strict=True)) and set(started.values()) <= {1}, "an index ran twice"
    assert all(
        job.state == "Canceled" or (job.state == "Finished" and started[job.id, job.element.index]) for job in jobs
    )
    assert all(sum(each.time <= run.time < each.end_time for each in runs) <= (limit or 99) for run in runs)
    assert not child or world.job(child).start_time >= max(job.end_time for job in jobs)
    stored = world.read(lambda connection: connection.execute(schema.arrays.select()).one())
    assert stored.unsuccessful == sum(job.state == "Canceled" for job in jobs)


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_every_index_runs_exactly_once(seed):
    arrays_only(seed)


def test_the_simulation_catches_a_range_that_is_not_stored(monkeypatch):
    monkeypatch.setattr(splitting, "_drop", lambda cluster, each: splitting.arrays.unlist(cluster, each))
    with pytest.raises(AssertionError):
        for seed in range(50):
            arrays_only(seed)

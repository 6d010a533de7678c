"""Quotas hold over all of a user's or a project's jobs, and keep nobody else waiting."""

import pytest

from packhorse.daemons.head import _SYSTEM_WIDE
from packhorse.model import api
from packhorse.model.api.quotas import QuotaChange
from packhorse.model.errors import InvalidRequest, NotFound
from packhorse.model.quotas import UNLIMITED, Period
from packhorse.model.records import HOUR
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.model.spec.states import TaskType, Unit
from packhorse.model.spec.values import Layout, Resources, Sweep
from packhorse.scheduler import events
from packhorse.scheduler.handlers import quota_requests
from tests.support.world import USER, World

ANN = f"user:{USER}"
QUIET = {"heartbeat_interval": 1800}


def sweep(seconds=100, runs=50, **more):
    return TaskSpec(f"sleep {seconds}", sweep=Sweep(1, runs), **more)


def wide(cores, seconds=100):
    return TaskSpec(f"sleep {seconds}", resources=Resources(cores, cores))


def states(world, *jobs):
    return [world.job(job).state for job in jobs]


def used(world, subject):
    return next(each.used for each in world.query(quota_requests.listing) if each.subject == subject)


def restart(world, seconds=1):
    world.kill_head()
    world.advance(seconds)
    world.start_head()
    world.advance(1)


@pytest.mark.parametrize("task", [sweep(), TaskSpec("sleep 999", type=TaskType.SERVICE)], ids=["sweep", "service"])
def test_growth_stops_at_the_quota_and_across_a_restart(task, each_database):
    world = World(nodes=2, cores=4)
    world.set_quota("user:*", cores=3)
    first, grower = world.submit("sleep 10"), world.submit(task)
    others = world.submit(sweep(), user="bob")
    assert [world.cores_of(job) for job in (first, grower, others)] == [1, 2, 3]
    restart(world)
    assert world.cores_of(grower) == 2
    world.advance(10)
    assert (world.cores_of(grower), used(world, ANN).cores) == (3, 3)


def test_an_array_keeps_to_the_cap_on_jobs():
    world = World(cores=8)
    world.set_quota(ANN, jobs=2)
    world.ask(events.CreateJob(USER, api.NewJob(tasks=[TaskSpec("sleep 10")], array=api.Array(indices=[*range(6)]))))
    for started in (2, 4, 6):
        world.advance(5)
        assert len(world.launches) == started
        world.advance(5.1)


@pytest.mark.parametrize(
    ("caps", "task", "job", "words"),
    [
        ({"cores": 3}, wide(2), {}, "is 3 cores. In use: 2 cores, and it needs 2 cores more."),
        ({"cores": 5}, wide(1), {"exclusive": True}, "In use: 4 cores, and it needs 4 cores more."),
        ({"cores": 5}, TaskSpec("sleep 100", resources=Resources(1, 1, Unit.NODE)), {}, "needs 4 cores more"),
        ({"gpus": 1}, TaskSpec("sleep 100", gpus=1), {}, "is 1 GPU."),
        ({"gpus": 1}, TaskSpec("sleep 100", resources=Resources(1, 1, Unit.GPU)), {}, "is 1 GPU."),
        ({"memory_mb": 500}, wide(2), {"process_memory": 200}, "it needs 400 MB of memory more"),
        ({"memory_mb": 500}, wide(2), {"node_memory": 200, "layout": Layout(2, nodes=2)}, "needs 400 MB of memory"),
        ({"jobs": 1}, wide(1), {}, "is 1 running job."),
    ],
)
def test_a_job_at_its_quota_says_so_and_blocks_nobody(caps, task, job, words):
    world = World(nodes=0, licenses={"x": 2})
    for name in ("n1", "n2", "n3"):
        world.add_node(name, cores=4, gpus=2)
    world.set_quota(ANN, **caps)
    running, waiting = (world.submit(task, **job, priority=3000, licenses=("x:1",)) for _ in range(2))
    behind = world.submit(wide(8), user="bob", licenses=("x:1",))
    assert states(world, running, waiting, behind) == ["Running", "Queued", "Running"]
    assert f"The quota of {ANN} " in world.why(waiting) and words in world.why(waiting)
    world.advance(101)
    assert states(world, waiting) == ["Running"]


def test_a_job_at_its_users_quota_holds_back_nothing_of_its_projects_nor_its_users_smaller_jobs():
    world = World(cores=8)
    world.set_quota(ANN, cores=4)
    world.set_quota("project:wing", cores=6)
    jobs = [world.submit(wide(cores), project="Wing") for cores in (3, 3, 1)]
    jobs += [world.submit(wide(cores), project="WING", user="bob") for cores in (2, 1)]
    assert states(world, *jobs) == ["Running", "Queued", "Running", "Running", "Queued"]
    assert "project:wing is 6 cores" in world.why(jobs[-1])


def test_a_whole_node_is_taken_where_it_fits_and_none_is_reserved_where_it_does_not():
    world = World(nodes=0)
    world.add_node("large", cores=8)
    world.add_node("small", cores=2)
    world.set_quota(ANN, cores=5)
    first, second = (world.submit("sleep 100", exclusive=True) for _ in range(2))
    behind = world.submit(wide(8), user="bob")
    assert (list(world.job(first).allocation), states(world, second, behind)) == (["small"], ["Queued", "Running"])
    assert "It needs 8 cores, and the quota" in world.why(second)
    world.advance(101)
    assert list(world.job(second).allocation) == ["small"]


@pytest.mark.parametrize(
    ("task", "job", "words"),
    [
        (wide(6), {}, "It needs 6 cores, and the quota of user:ann is 5 cores."),
        (wide(5), {"exclusive": True}, "It needs 8 cores"),
        (TaskSpec("true", gpus=2), {}, "It needs 2 GPUs"),
        (wide(2), {"process_memory": 300}, "It needs 600 MB of memory"),
        (wide(2), {"runtime": 2 * HOUR}, "It needs 4 core-hours, and the quota of user:ann is 3 core-hours."),
    ],
)
def test_a_job_that_could_never_fit_is_refused_at_once(task, job, words):
    world = World(nodes=0)
    for name in ("n1", "n2"):
        world.add_node(name, cores=4, gpus=2)
    world.set_quota("user:*", cores=5, gpus=1, memory_mb=500, core_hours=3)
    refused = world.job(world.submit(task, **{"process_memory": 1, **job}))
    assert refused.state == "Failed" and words in refused.error_message


def test_lowering_a_quota_stops_nothing_and_takes_hold_as_runs_end():
    world = World(cores=8)
    big, grower = world.submit(wide(4, seconds=500)), world.submit(sweep(10))
    assert "not stopped" in world.set_quota(ANN, cores=2).notes[0]
    assert [world.cores_of(big), world.cores_of(grower)] == [4, 4]
    world.advance(11)
    assert [world.cores_of(big), world.cores_of(grower)] == [4, 1]
    world.advance(600)
    assert states(world, big, grower) == ["Finished", "Finished"] and set(world.starts.values()) == {1}


def test_a_quota_takes_from_the_default_only_what_it_does_not_state():
    world = World(cores=8)
    world.set_quota("user:*", cores=2, jobs=1)
    world.set_quota(ANN, cores=UNLIMITED)
    grower, second = world.submit(sweep(10, runs=5)), world.submit("true")
    assert (world.cores_of(grower), states(world, second)) == (5, ["Queued"])
    world.ask(events.ChangeQuota(QuotaChange.removing("user:*")))
    world.advance(1)
    assert states(world, second) == ["Finished"]
    with pytest.raises(NotFound):
        world.ask(events.ChangeQuota(QuotaChange.removing("user:*")))


def test_a_project_is_for_its_members_however_a_job_comes_by_it():
    world = World(cores=4)
    world.set_quota("project:wing", members=(USER,))
    assert "bob is not a member" in world.job(world.submit("true", user="bob", project="Wing")).error_message
    with pytest.raises(InvalidRequest, match="bob is not a member"):
        world.modify(world.submit("sleep 99", user="bob"), project="wing")
    waiting = world.submit(wide(4), project="wing")
    with pytest.raises(InvalidRequest, match="bob is not a member"):
        world.do(events.ModifyJob, waiting, api.JobChange(run_as="bob"))
    world.cancel(waiting)
    running = world.submit("sleep 99", project="wing")

    world.set_quota("project:wing", members=("bob",))
    with pytest.raises(InvalidRequest, match="ann is not a member"):
        world.do(events.RequeueJob, running)
    assert "ann is not a member" in world.do(events.RequeueJob, waiting).rejection
    assert "ann is not a member" in world.do(events.SubmitJob, world.do(events.CloneJob, running).job_id).rejection
    assert states(world, running) == ["Running"]


def test_members_of_the_default_close_the_way_round_by_a_new_project_or_none():
    world = World()
    world.set_quota("project:*", members=("root",))
    world.set_quota("project:wing", members=(USER,))
    unnamed, invented, own = (world.job(world.submit("true", project=name)) for name in ("", "new", "wing"))
    assert unnamed.error_message == "It must name a project. ann is a member of wing."
    assert (invented.state, own.state) == ("Failed", "Finished")


def test_a_running_job_takes_its_cores_along_to_another_project_only_if_they_fit():
    world = World(cores=8)
    world.set_quota("project:*", cores=3)
    mover, stayer = world.submit(wide(2), project="a"), world.submit(wide(2), project="b")
    waiting = world.submit(wide(2), project="a")
    with pytest.raises(InvalidRequest, match="project:b is 3 cores"):
        world.modify(mover, project="b")
    world.modify(mover, project="c")
    assert states(world, mover, stayer, waiting) == ["Running"] * 3


def test_no_run_starts_once_the_core_hours_are_used_until_the_next_period(each_database):
    world = World(cores=2, **QUIET)  # It begins at 08:00 UTC.
    world.set_quota(ANN, core_hours=3, period=Period.DAY)
    job = world.submit(sweep(HOUR / 2, runs=10))
    world.advance(0.6 * HOUR)
    restart(world, 0.15 * HOUR)
    assert used(world, ANN).core_hours == pytest.approx(1.5, abs=0.01)
    world.advance(15 * HOUR)
    assert (len(world.launches), world.cores_of(job)) == (6, 0)
    assert "is 3 core-hours" in world.why(job) and "A new period begins" in world.why(job)
    world.advance(1.5 * HOUR)
    assert states(world, job) == ["Finished"]
    assert used(world, ANN).core_hours == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize(
    "task", [wide(2, 99 * HOUR), TaskSpec(f"sleep {99 * HOUR}", type=TaskType.SERVICE)], ids=["basic", "service"]
)
def test_work_without_a_time_limit_is_preempted_within_a_minute_and_runs_in_the_next_period(task):
    world = World(cores=2, **QUIET)
    world.set_quota(ANN, core_hours=3, period=Period.DAY)
    job = world.submit(task)
    world.advance(HOUR)
    restart(world)
    world.advance(14 * HOUR)
    assert states(world, job) == ["Queued"] and "A new period begins" in world.why(job)
    assert 3 <= used(world, ANN).core_hours <= 3 + 2 * 61 / HOUR
    world.advance(1.5 * HOUR)
    assert world.cores_of(job) == 2


@pytest.mark.parametrize("before", [{"cores": 9}, {"core_hours": 99}, {"core_hours": 1, "period": Period.DAY}])
def test_a_new_or_lower_cap_on_core_hours_spares_the_runs_that_are_under_way(before):
    world = World(cores=2, **QUIET)
    world.set_quota("user:*", **before)
    earlier = world.submit(f"sleep {3 * HOUR}")
    world.advance(60)
    world.set_quota(ANN, core_hours=1, period=Period.MONTH)
    world.advance(60)
    later = world.submit(f"sleep {3 * HOUR}")
    restart(world)
    world.advance(3 * HOUR)
    assert states(world, earlier, later) == ["Finished", "Queued"]


def test_a_running_job_does_not_move_to_a_project_whose_core_hours_are_used():
    world = World()
    world.ask(events.ChangeQuota(QuotaChange(subject="project:a", core_hours=1), {Period.MONTH: {"project:a": HOUR}}))
    with pytest.raises(InvalidRequest, match="project:a is 1 core-hours"):
        world.modify(world.submit("sleep 99"), project="a")


def test_a_cap_on_memory_is_not_escaped_by_asking_for_none():
    world = World(cores=2)
    grower, waiting = world.submit(sweep(10, runs=6)), world.submit("true", priority=1000)
    world.set_quota(ANN, memory_mb=500)
    world.set_quota("project:wing", memory_mb=500)
    assert "must say how much" in world.job(world.submit("true")).error_message
    world.advance(11)
    assert world.cores_of(grower) == 1 and "must say how much" in world.why(waiting)
    with pytest.raises(InvalidRequest, match="must say how much"):
        world.modify(world.submit("sleep 9", user="bob"), project="wing")
    world.advance(60)
    assert states(world, grower, waiting) == ["Finished", "Queued"]
    world.modify(waiting, process_memory=100)
    world.advance(1)
    assert states(world, waiting) == ["Finished"]


def test_idle_cores_go_back_once_the_core_hours_are_used():
    world = World(**QUIET)
    world.set_quota(ANN, core_hours=1)
    job = world.submit("true", run_until_canceled=True)
    world.advance(2 * HOUR)
    assert (world.cores_of(job), used(world, ANN).core_hours) == (0, pytest.approx(1, abs=0.02))


def test_jobs_with_run_time_limits_never_overrun_the_core_hours():
    world = World(cores=8, **QUIET)
    world.set_quota(ANN, core_hours=5)
    jobs = [world.submit(f"sleep {seconds}", runtime=2 * HOUR) for seconds in (600, 9 * HOUR, 9 * HOUR, 9 * HOUR)]
    assert states(world, *jobs) == ["Running", "Running", "Queued", "Queued"]
    with pytest.raises(InvalidRequest, match="quota"):
        world.modify(jobs[1], runtime=4 * HOUR)
    restart(world)
    world.advance(6 * HOUR)
    assert states(world, *jobs) == ["Finished", "Canceled", "Canceled", "Queued"]
    assert used(world, ANN).core_hours == pytest.approx(4 + 1 / 6, abs=0.01)


def test_a_new_cap_on_core_hours_starts_from_what_the_period_has_seen():
    world = World()
    change = QuotaChange(subject="user:*", core_hours=1)
    world.ask(events.ChangeQuota(change, {Period.MONTH: {ANN: HOUR}, Period.DAY: {ANN: 0}}))
    assert states(world, world.submit("true"), world.submit("true", user="bob")) == ["Queued", "Finished"]


def test_a_job_that_requeues_itself_for_ever_starves_nobody():
    world = World(cores=1)
    looper, other = world.submit("sleep 99"), world.submit("true")
    for _ in range(2):
        world.do(events.RequeueJob, looper)
        world.advance(1)
    assert states(world, other, looper) == ["Finished", "Running"]


def test_a_flood_of_jobs_starves_nobody_on_a_shared_cluster(monkeypatch):
    world = World(cores=4, fair_share=_SYSTEM_WIDE.fair_share)
    flood = api.NewJob(spec=JobSpec(), tasks=[TaskSpec("sleep 10")], array=api.Array(indices=[*range(10_000)]))
    monkeypatch.setattr(type(world.scheduler), "_check", lambda self: None)  # It would visit each job for each event.
    world.ask(events.CreateJob(USER, flood))
    late = world.submit("true", user="bob")
    world.advance(11)
    assert states(world, late) == ["Finished"]

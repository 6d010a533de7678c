"""What is kept of runs, steps and the lives of a job, and what a job is charged."""

import random

import pytest
from sqlalchemy import delete, func, select, update

from packhorse import Resources, Sweep, TaskSpec
from packhorse.model import api
from packhorse.model.api.reports import ReportQuery
from packhorse.model.api.results import RowPlace
from packhorse.model.records import Changes, Erasure
from packhorse.model.spec.values import Layout
from packhorse.model.usage import ResourceUsage
from packhorse.scheduler import events
from packhorse.scheduler.resources import fair_share
from packhorse.store import schema, writes
from packhorse.store.history import reports, results, usage
from tests.core.test_slurm_jobs import run_step, submit
from tests.support.world import USER, FakeRunner, World

pytestmark = pytest.mark.usefixtures("each_database")


@pytest.fixture(autouse=True)
def measured(monkeypatch):
    """A command that says `hold N` holds N KB, and keeps one core busy."""

    def with_usage(runner, result):
        if held := runner.says(r"hold (\d+)"):
            result.usage = ResourceUsage(user_seconds=result.seconds, peak_memory_kb=int(held[1]), written_bytes=1)
            result.usage.peak_gpu_memory_kb = int(held[1])
        return result

    monkeypatch.setattr(FakeRunner, "with_scripts", with_usage)


def job_usage(world, job):
    return world.read(usage.job_usage, job, world.now + world.wall_offset)


def attempts(world, job):
    return world.read(usage.attempts_of, [job])


def about(value):
    return pytest.approx(value, abs=0.5)


def test_retries_and_requeues_keep_each_run_once_until_the_purge():
    world = World()
    job = world.submit(TaskSpec("hold 7 sleep 10 exit 3 if 2", sweep=Sweep(1, 2)), retries=1)
    world.advance(30)
    world.do(events.RequeueJob, job)
    world.advance(30)
    failures = [(each.life, each.state, each.exit_code) for each in attempts(world, job) if each.subtask_id == 2]
    assert failures == [(0, "Queued", 3), (0, "Failed", 3), (1, "Queued", 3), (1, "Failed", 3)]
    found = job_usage(world, job)
    assert (found.runs, found.used.cpu_seconds, found.used.peak_memory_kb) == (5, about(50), 7)
    assert [(life.state, life.cores, life.core_seconds) for life in found.lives] == [
        ("Failed", 2, about(30)),
        ("Failed", 1, about(20)),
    ]
    world.ask(events.PurgeJobs([job]))
    while world.read(writes.purge_some):
        pass
    for table in (schema.attempts, schema.lives):
        assert world.read(lambda store, table=table: store.scalar(select(func.count()).select_from(table))) == 0


def test_a_job_that_an_earlier_release_requeued_is_charged_for_its_last_life():
    world = World()
    world.wall_offset = 0  # The simulated nodes give times without it.
    job = world.submit(TaskSpec("sleep 10 exit 1", resources=Resources(2, 2)))
    world.advance(500)
    world.do(events.RequeueJob, job)
    world.advance(30)
    _, last = job_usage(world, job).lives
    for statement in (delete(schema.lives), delete(schema.attempts), update(schema.jobs).values(holding=None)):
        world.store.execute(statement)
    world.store.commit()
    (life,) = job_usage(world, job).lives
    assert (life.nodes, life.cores, life.core_seconds) == ({"n1": 2}, 2, about(20))
    assert life.start_time.timestamp() == about(last.start_time.timestamp())


def test_what_was_not_measured_is_empty_and_a_lost_run_has_its_time():
    world = World(cores=3)
    job = world.submit("hold 2048 sleep 1", "sleep 1", TaskSpec("hold 2048 sleep 99", rerunnable=False))
    world.advance(20)
    world.nodes["n1"].reboot()
    world.nodes["n1"].start_manager()
    world.advance(1)
    rows = world.read(results.page, results.View(job), RowPlace(), world.now + world.wall_offset).rows
    figures = [(row.seconds, row.cpu_seconds, row.peak_memory_mb) for row in rows]
    assert figures == [(about(1), about(1), 2), (about(1), 0, None), (about(20), None, None)]


def test_a_run_that_two_erasures_name_is_kept_once():
    world = World()
    job = world.submit(TaskSpec("true", sweep=Sweep(1, 3)))
    world.advance(5)
    erasures = [Erasure(job, 1, spans) for spans in ([(1, 2)], [(2, 3)], [(1, -5)])]
    world.read(writes.write, Changes(subtasks=erasures), {})
    assert sorted(each.subtask_id for each in attempts(world, job)) == [1, 2, 3]


def test_each_life_tells_where_it_ran_and_why_it_ended():
    world = World(cores=4)
    job = submit(world, Layout(3), "sleep 1000", node_memory=100)
    world.advance(10)
    world.do(events.RequeueJob, job)
    world.advance(20)
    world.add_node("n2", 3)
    world.nodes["n1"].reboot()
    world.ask(events.TakeOffline("n1", api.NodeOutage()))
    world.nodes["n1"].start_manager()
    world.advance(30)
    first, second, third = job_usage(world, job).lives
    assert [(life.number, life.state, life.end_cause, life.nodes) for life in (first, second, third)] == [
        (0, "Queued", "Request", {"n1": 3}),
        (1, "Queued", "NodeFailure", {"n1": 3}),
        (2, "Running", None, {"n2": 3}),
    ]
    assert first.start_time < first.end_time == second.submit_time <= second.start_time
    assert (first.memory_mb, first.core_seconds, third.end_time) == (100, about(30), None)
    assert second.core_seconds + third.core_seconds == about(150)


@pytest.mark.parametrize(("exclusive", "cores", "gpus"), [(False, 1, 0), (True, 4, 2)])
def test_fair_share_the_report_and_the_job_itself_are_charged_alike(exclusive, cores, gpus):
    world = World(0, fair_share_days=3650)
    world.add_node("n1", 4, gpus=2)
    job = world.submit(TaskSpec("sleep 100", resources=Resources(1, 1)), exclusive=exclusive)
    for seconds in (50, 100):  # While it runs, and after its end.
        world.advance(50.05)
        total = world.read(reports.report, ReportQuery(), world.now + world.wall_offset).total
        (life,) = job_usage(world, job).lives
        assert (life.cores, life.gpus) == (cores, gpus)
        assert total.core_hours * 3600 == pytest.approx(life.core_seconds) == about(cores * seconds)
        assert total.gpu_hours * 3600 == pytest.approx(life.gpu_seconds) == about(gpus * seconds)
        assert world.query(fair_share.use, USER) == about(life.core_seconds + life.gpu_seconds)


@pytest.mark.parametrize("seed", range(3))
def test_a_run_peaks_with_the_steps_that_overlap_most_even_across_restarts(seed):
    world, rng, spans = World(), random.Random(seed), []
    job = submit(world, Layout(2), "hold 1 sleep 400")
    for _ in range(15):
        seconds, held = rng.randrange(1, 40) + 0.5, rng.randrange(1, 1000)
        spans.append((world.now, world.now + seconds, 2 * held))
        run_step(world, job, f"hold {held} sleep {seconds}", tasks=2, overlap=True)
        world.advance(rng.randrange(1, 15))
        if rng.random() < 0.2:
            world.kill_head()
            world.start_head()
            world.advance(0.01)
    world.advance(400)
    peak = max(sum(held for start, end, held in spans if start <= moment < end) for moment, _, _ in spans)
    (result,) = world.subtasks(job)
    assert (result.peak_memory_kb, result.peak_gpu_memory_kb, result.written_bytes) == (1 + peak, peak, 31)
    assert result.cpu_seconds == about(400 + 2 * sum(end - start for start, end, _ in spans))
    assert [each.step for each in attempts(world, job) if each.kind == "Step"] == list(map(str, range(15)))


def test_steps_are_kept_however_they_end():
    world = World(2, cores=2, heartbeat_interval=1)
    job = submit(world, Layout(4), "sleep 1000")
    for command in ("/bin/exit 4", "sleep 500", "hold 5 sleep 500"):
        run_step(world, job, command, tasks=2, overlap=True)
    world.advance(1)
    world.do(events.CancelStep, job, "1", True)
    world.advance(1)
    world.nodes[world.launches[0].node].cut_off = True
    world.advance(30)
    steps = [(each.name, each.state, each.end_cause) for each in attempts(world, job) if each.kind == "Step"]
    assert steps == [
        ("exit 4", "Failed", "ExitCode"),
        ("sleep 500", "Canceled", "Request"),
        ("hold 5 sleep 500", "Failed", "NodeFailure"),
    ]


def all_rows(world, job):
    pages = [world.read(results.page, results.View(job), RowPlace(), world.now + world.wall_offset)]
    while pages[-1].next:
        pages.append(world.read(results.page, results.View(job), pages[-1].next, world.now + world.wall_offset))
    names = pages[0].columns.place + pages[0].columns.parameters
    rows = [row for page in pages for row in page.rows]
    return names, [(*map((row.place | row.parameters).get, names), row.state, row.exit_code) for row in rows]


@pytest.mark.parametrize("size", [1, 2, 3, 100])
def test_pages_of_rows_join_up_across_tasks_and_elements(monkeypatch, size):
    monkeypatch.setattr(results, "PAGE_ROWS", size)
    monkeypatch.setattr(schema, "INPUTS_PER_ROW", 2)
    world = World(cores=1)
    sweep = TaskSpec("sleep 99 if 2", name="s", sweep=Sweep(10, 30, 10))
    job = world.submit(TaskSpec("exit 1 if 2", inputs=["a", "b", "c"]), TaskSpec("true", name="one"), sweep)
    world.advance(5)
    assert all_rows(world, job) == (
        ["task", "name", "index", "input"],
        [
            (1, "", 1, "a", "Finished", 0),
            (1, "", 2, "b", "Failed", 1),
            (1, "", 3, "c", "Finished", 0),
            (2, "one", None, None, "Finished", 0),
            (3, "s", 10, None, "Finished", 0),
            (3, "s", 20, None, "Running", None),
            (3, "s", 30, None, "Queued", None),
        ],
    )
    world.cancel(job)
    world.advance(5)
    request = api.NewJob(tasks=[TaskSpec("sleep 10")], array=api.Array(indices=[0, 2, 4, 6, 9]))
    array = world.ask(events.CreateJob(USER, request)).job_id
    world.advance(15)
    array = world.job(array).element.array_id
    states = [("Finished", 0), ("Running", None), *[("Queued", None)] * 3]
    rows = [(2 + place, index, *states[place]) for place, index in enumerate((0, 2, 4, 6, 9))]
    assert all_rows(world, array) == (["job", "index"], rows)
    assert all_rows(world, array - 1) == (["job", "index"], rows[3:4])

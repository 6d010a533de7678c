"""Jobs that cannot start, keep failing, never fit or never stop talking say so, and harm no other job."""

import itertools
import sqlite3
from contextlib import closing

import pytest

from packhorse import JobSpec, NotFound, OutputMissing, Resources, TaskSpec, TaskType, Unit
from tests.support.cluster import busy_cores, until_file, wait_until


def test_a_hundred_tasks_that_cannot_start_name_node_path_and_error_and_leak_nothing(shared, api):
    missing = str(shared.work / "missing")
    faults = [
        (TaskSpec("true", workdir=missing), f"cannot enter the working directory {missing}"),
        (TaskSpec("true", stdout=f"{missing}/out"), f"cannot open the output file {missing}/out"),
        (TaskSpec("true", stderr=f"{missing}/err"), f"cannot open the error file {missing}/err"),
        (TaskSpec("true", stdin=missing), f"cannot open the input file {missing}"),
        (TaskSpec([missing]), f"cannot run {missing}"),
    ]
    for job, cause in [(api.submit(task), cause) for task, cause in faults * 20]:
        assert job.wait(60).state == "Failed"
        (result,) = job.results()
        assert result.error_message == f"On {next(iter(result.nodes))}: {cause}: No such file or directory."
    assert api.submit(TaskSpec("true", resources=Resources(6, 6))).wait(60).state == "Finished"
    assert [(node["state"], node["busy_cores"]) for node in shared.status()["nodes"]] == [("Online", 0)] * 3


def test_a_node_whose_preparation_fails_is_left_out_of_that_job_only(shared, api):
    prepare = "echo $PACKHORSE_NODE >> prepared; [ $PACKHORSE_NODE != node2 ]"
    work = TaskSpec(f"echo $PACKHORSE_NODE >> worked; {until_file('go')}", inputs=list("abcdefghijkl"))
    job = api.submit(TaskSpec(prepare, type=TaskType.NODE_PREP), work)
    wait_until(lambda: len(shared.lines("worked")) == 4 and "node2" in shared.lines("prepared"), "the job to spread")
    assert api.submit(TaskSpec("true"), job=JobSpec(requested_nodes=("node2",))).wait(60).state == "Finished"
    (shared.work / "go").touch()
    job.wait(60)
    assert sorted(shared.lines("prepared")) == ["node1", "node2", "node3"]
    assert (len(shared.lines("worked")), set(shared.lines("worked"))) == (12, {"node1", "node3"})


def test_a_job_whose_preparation_fails_everywhere_ends_and_shows_the_error(shared, api):
    prepare = "echo $PACKHORSE_NODE >> prepared; echo no licence server; exit 1"
    job = api.submit(TaskSpec(prepare, type=TaskType.NODE_PREP), TaskSpec("date > ran"))
    assert job.wait(60).state == "Failed"
    assert (sorted(shared.lines("prepared")), shared.lines("ran")) == (["node1", "node2", "node3"], [])
    why = shared.packhorse("why", job.id).stdout
    assert "Preparation" in why
    assert "no licence server" in why


def test_a_service_that_keeps_failing_is_restarted_ever_more_slowly_and_can_be_canceled(cluster):
    cluster.up(cores=16)
    with cluster.api() as api:
        service = TaskSpec("exit 1", type=TaskType.SERVICE)
        job = api.submit(service, job=JobSpec(resources=Resources(16, 16)))
        wait_until(lambda: job.info().counts.ended >= 16 * 5, "five starts on each core")
        wait_until(lambda: "restart is delayed" in job.info().pending_reason, "the job to say why it idles")
        job.cancel()
        assert job.wait(60).state == "Canceled"
        starts = sorted(result.start_time.timestamp() for result in job.results() if result.start_time)
    # However the starts are spread over the cores, waits that double from a quarter of a second allow only so many.
    lasted = starts[-1] - starts[0]
    rounds = 3 + next(count for count in itertools.count() if 0.25 * (2 ** (count + 1) - 1) > lasted)
    assert 16 * 5 <= len(starts) <= 16 * rounds
    assert busy_cores(cluster) == 0


def test_a_job_that_fits_no_node_is_refused_or_waits_aside_until_one_joins(cluster):
    cluster.up()
    wide = TaskSpec("echo $CCP_NODES", resources=Resources(2, 2, Unit.NODE))
    assert "needs 3 cores on one node" in cluster.packhorse("run", "--cores", 3, "--", "true", status=1).stderr
    cluster.cluscfg("setparams", "DisableResourceValidation=true")
    with cluster.api() as api:
        job = api.submit(wide, job=JobSpec(priority=4000, resources=wide.resources))
        assert [api.submit(TaskSpec("true")).wait(60).state for _ in range(3)] == ["Finished"] * 3
        assert "Queued. It needs 2 nodes" in cluster.packhorse("why", job.id).stdout
        cluster.packhorse("up", "--nodes", 2)
        assert job.wait(60).state == "Finished"
        assert sorted(next(job.results()).nodes) == ["node1", "node2"]


def test_a_flood_on_either_stream_is_capped_on_the_node_and_never_taken_for_whole_but_reaches_a_file_whole(cluster):
    cluster.up(OutputSpoolLimit=1)
    size = 50 * 2**20
    flood = f"{{ yes | head -c {size - 4}; echo end; }}"
    with cluster.api() as api:
        to_file = TaskSpec(flood, stdout="whole", workdir=str(cluster.work))
        job = api.submit(TaskSpec(flood), TaskSpec(f"{flood} >&2"), to_file)
        assert job.wait(120).state == "Finished"
        for result in list(job.results())[:2]:
            assert (result.output_size, result.output.count(b"truncated")) == (size, 1)
            with pytest.raises(OutputMissing, match=f"lacks bytes 1,048,577 to {size:,} of .* OutputSpoolLimit"):
                job.output(result)
    assert max(path.stat().st_size for path in cluster.home.glob("*/nodes/*/output/*")) == 2**20
    assert (cluster.work / "whole").stat().st_size == size
    (cluster.work / "whole").unlink()


def test_a_task_that_never_stops_talking_can_be_canceled(shared, api):
    job = api.submit(TaskSpec("yes | head -c 1000000; touch talking; exec yes"))
    wait_until((shared.work / "talking").exists)
    job.cancel()
    assert job.wait(60).state == "Canceled"
    assert next(job.results()).output.startswith(b"y\ny\n")


def test_old_jobs_leave_the_store_and_their_ids_are_never_used_again(cluster):
    cluster.up(TtlCompletedJobs=0)
    task = TaskSpec("echo $CCP_JOBID.{} >> ran", inputs=["a", "b"], workdir=str(cluster.work))

    def rows():
        tables = ("jobs", "tasks", "inputs", "subtasks", "leases", "holdings", "history", "requests", "purged_jobs")
        with closing(sqlite3.connect(next(cluster.home.glob("*/packhorse.db")), timeout=60)) as database:
            return sum(database.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables)

    with cluster.api() as api:
        ids = [api.submit(task).id for _ in range(200)]
        wait_until(lambda: rows() == 0, "the store to empty")
        with pytest.raises(NotFound):
            api.job(ids[-1])
        cluster.kill()
        cluster.packhorse("up")
        assert api.submit(TaskSpec("true")).id == ids[-1] + 1
    assert sorted(cluster.lines("ran")) == sorted(f"{job_id}.{value}" for job_id in ids for value in "ab")
    wait_until(lambda: not list(cluster.home.glob("*/nodes/*/spools/*")), "the node to forget its leases")

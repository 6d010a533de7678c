"""The names in `packhorse.__all__`."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import packhorse
from packhorse import InvalidRequest, JobSpec, NotFound, Resources, Sweep, TaskSpec, WrongState
from tests.support.cluster import until_file


def test_every_public_name_loads_and_no_other_does():
    assert [getattr(packhorse, name).__name__ for name in packhorse.__all__] == packhorse.__all__
    assert not hasattr(packhorse, "Client")


def test_a_script_needs_no_set_up(cluster):
    script = """if True:
        from packhorse import Cluster, Sweep, TaskSpec
        job = Cluster().submit(TaskSpec(["expr", "{}", "*", "{}"], sweep=Sweep(1, 4)))
        print(job.wait().state, [int(result.output) for result in job.results()])
    """
    done = cluster.run(sys.executable, "-c", script)
    assert (done.stdout, done.stderr) == ("Finished [1, 4, 9, 16]\n", "")


def test_a_job_of_dependent_tasks_runs_in_the_callers_folder(api):
    parts = TaskSpec(["echo", "{}"], name="parts", inputs=["a b", "$c"], stdout="part-{:02}")
    job = api.submit(parts, TaskSpec("cat part-*", depends_on=("parts",)), job=JobSpec(name="joined"))
    info = job.wait(60)
    assert (info.state, info.spec.name, info.counts.finished) == (packhorse.JobState.FINISHED, "joined", 3)
    assert [(result.task_id, result.input, result.exit_code, result.output) for result in job.results()] == [
        (1, "a b", 0, b""),
        (1, "$c", 0, b""),
        (2, None, 0, b"a b\n$c\n"),
    ]


def test_results_come_in_order_across_pages(api):
    job = api.submit(TaskSpec(["true"], sweep=Sweep(-500, 1500)))
    job.wait(120)
    assert [(result.index, result.state) for result in job.results()] == [(n, "Finished") for n in range(-500, 1501)]


def test_output_gives_all_of_what_a_result_has_the_ends_of(api):
    job = api.submit(TaskSpec("seq 50000; echo warning >&2", split_streams=True))
    job.wait(60)
    (result,) = job.results()
    whole = "".join(f"{number}\n" for number in range(1, 50001)).encode()
    assert (job.output(result), job.output(result, stderr=True)) == (whole, b"warning\n")
    assert (result.output[:2048], result.output[-2048:], result.output_size) == (
        whole[:2048],
        whole[-2048:],
        len(whole),
    )


def test_a_running_job_can_be_waited_for_extended_canceled_and_retried(shared, api):
    job = api.submit(TaskSpec(until_file("go")))
    with pytest.raises(TimeoutError, match=f"Job {job.id} is still"):
        job.wait(0.05)
    with pytest.raises(WrongState):
        job.retry()
    assert job.add(TaskSpec("touch added")) == 2
    job.cancel()
    assert job.wait(60).state == "Canceled"
    (shared.work / "go").touch()
    api.job(job.id).retry()
    assert (job.wait(60).state, (shared.work / "added").exists()) == ("Finished", True)


def test_a_request_key_makes_one_job_however_many_threads_use_it(shared, api):
    task = TaskSpec("echo once >> ran")
    with ThreadPoolExecutor(8) as pool:
        jobs = list(pool.map(lambda _: api.submit(task, request_key="night run é"), range(16)))
    assert {job.id for job in jobs} == {jobs[0].id}
    jobs[0].wait(60)
    assert shared.lines("ran") == ["once"]
    other = api.submit(task, request_key="another")
    assert (other.id, other.wait(60).state) == (jobs[0].id + 1, "Finished")


def test_a_request_key_outlives_the_head(cluster):
    with cluster.api() as api:
        first = api.submit(TaskSpec("true"), request_key="key")
        cluster.kill()
        assert api.submit(TaskSpec("true"), request_key="key").id == first.id


@pytest.mark.parametrize(
    ("task", "advice"),
    [
        ("true", "Expected a TaskSpec"),
        (TaskSpec("a\0b"), "NUL"),
        (TaskSpec("\ud800"), "cannot be sent"),
        (TaskSpec([]), "(?i)command"),
        (TaskSpec(["echo", 1]), "(?i)command"),
        (TaskSpec("true", runtime=-1), "(?i)runtime"),
        (TaskSpec("true", env={"A=B": "c"}), "A=B"),
        (TaskSpec("true", sweep=Sweep(1, 10**30)), "(?i)sweep|parametric"),
        (TaskSpec("true", sweep=Sweep(1, 1_000_001)), "1,000,000"),
        (TaskSpec("true", depends_on=("nobody",)), "nobody"),
        (TaskSpec("true", resources=Resources(99)), "99 cores"),
    ],
)
def test_a_bad_task_raises_invalid_request_and_says_what_is_wrong(api, task, advice):
    with pytest.raises(InvalidRequest, match=advice):
        api.submit(task)


def test_an_unknown_job_raises_not_found(api):
    with pytest.raises(NotFound, match="no job 999999"):
        api.job(999999)


def test_paths_may_be_path_objects(shared, api):
    source = shared.work / os.fsdecode(b"in\xff")
    source.write_text("text")
    job = api.submit(TaskSpec(["cat", source], stdout=shared.work / "out", workdir=shared.work))
    assert (job.wait(60).state, shared.lines("out")) == ("Finished", ["text"])

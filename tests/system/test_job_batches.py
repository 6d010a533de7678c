"""`Cluster.submit_many` and `Cluster.wait`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from packhorse import InvalidRequest, JobSpec, NotFound, Resources, TaskSpec
from tests.support.cluster import until_file

TRUE = TaskSpec(["true"])


def test_each_job_is_a_task_or_a_list_that_may_have_its_own_spec(shared, api):
    given = TaskSpec("touch made"), [TRUE, TaskSpec("exit 3")], (JobSpec(name="own"), TRUE)
    jobs = api.submit_many(iter(given), job=JobSpec(name="shared"))
    infos = api.wait([jobs[2], jobs[0].id, jobs[1], jobs[2]], 60)
    assert [(info.id - jobs[0].id, info.spec.name, info.state, info.counts.total) for info in infos] == [
        (2, "own", "Finished", 1),
        (0, "shared", "Finished", 1),
        (1, "shared", "Failed", 2),
        (2, "own", "Finished", 1),
    ]
    assert (shared.work / "made").exists()
    assert api.submit_many([]) == api.wait([]) == []


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ([TRUE, TaskSpec("true", resources=Resources(99))], "No job was created.* number 2 .*99 cores"),
        ([TRUE, "true"], "Expected a TaskSpec, not a str"),
        ([TRUE, TaskSpec("true", runtime=-1)], r"(?i)runtime"),
        ([TRUE, [JobSpec()]], "number 2 .*no task"),
        ([TRUE] * 1001, "At most 1,000 jobs"),
    ],
)
def test_a_bad_list_makes_no_job(api, given, advice):
    before = api.submit(TRUE).id
    with pytest.raises(InvalidRequest, match=advice):
        api.submit_many(given)
    assert api.submit(TRUE).id == before + 1


def test_a_wait_is_for_all_of_them_however_many_they_are(shared, api):
    slow, quick = api.submit_many([TaskSpec(until_file("go")), TRUE])
    quick.wait(60)
    with pytest.raises(TimeoutError, match=f"Job {slow.id} is still .* 1 of 2"):
        api.wait([quick, slow], 0.05)
    with pytest.raises(NotFound, match="no job 999999"):
        api.wait([slow, 999999])
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(api.wait, [*[quick] * 1000, slow], 60)
        (shared.work / "go").touch()
        assert [info.state for info in waiting.result()] == ["Finished"] * 1001


def test_a_request_key_and_a_wait_outlive_the_head(cluster):
    tasks = [TaskSpec(f"{until_file('go')}; echo {name} >> ran", workdir=cluster.work) for name in "ab"]
    with cluster.api() as api, ThreadPoolExecutor() as pool:
        ids = [job.id for job in api.submit_many(tasks, request_key="key")]
        waiting = pool.submit(api.wait, ids, 60)
        cluster.kill()
        assert [job.id for job in api.submit_many(tasks, request_key="key")] == ids
        (cluster.work / "go").touch()
        assert [info.state for info in waiting.result()] == ["Finished"] * 2
    assert sorted(cluster.lines("ran")) == ["a", "b"]

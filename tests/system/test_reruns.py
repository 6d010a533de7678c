"""Whether a merge runs after a failure depends on the interface. After a retry it is whole from all of them."""

import pytest

from packhorse import JobSpec, Sweep, TaskSpec
from packhorse.client.calls import Client
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.model import api

SOLVE, MERGE = "[ {0} != 3 -o -e mended ] && echo {0} > part-{0}", "cat part-? > all"


def with_commands(cluster, folder):
    job = int(cluster.job("new").stdout.split()[-1].rstrip("."))
    cluster.job("add", job, f"/workdir:{folder}", "/name:solve", "/parametric:1-4", SOLVE.format("*"))
    cluster.job("add", job, f"/workdir:{folder}", "/depend:solve", MERGE)
    cluster.job("submit", f"/id:{job}")
    return job


def with_api(cluster, folder, **fields):
    solve = TaskSpec(SOLVE.format("{}"), name="solve", sweep=Sweep(1, 4), workdir=str(folder))
    merge = TaskSpec(MERGE, depends_on=("solve",), workdir=str(folder))
    client = Client(LocalEndpoint(Home(str(cluster.home))))
    return client.create_job(api.NewJob(spec=JobSpec(**fields), tasks=[solve, merge])).job_id


@pytest.mark.parametrize(
    ("submit", "fields", "merges_at_once"),
    [(with_commands, {}, True), (with_api, {}, False), (with_api, {"fail_dependent_tasks": False}, True)],
)
def test_a_retry_makes_the_merge_whole(shared, tmp_path, submit, fields, merges_at_once):
    job = submit(shared, tmp_path, **fields)
    shared.packhorse("wait", job, status=1)
    assert (tmp_path / "all").exists() == merges_at_once
    (tmp_path / "mended").touch()
    shared.packhorse("retry", job)
    assert (tmp_path / "all").read_text().split() == ["1", "2", "3", "4"]

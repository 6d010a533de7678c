"""A cluster moves from SQLite to PostgreSQL and back, with its work still running."""

import pytest

from packhorse import TaskSpec
from packhorse.model.api import JobFilter, NewJob
from tests.support import postgres
from tests.support.cluster import until_file, wait_until


@pytest.fixture(autouse=True)
def _begin_on_sqlite(monkeypatch):
    monkeypatch.delenv("PACKHORSE_TEST_DATABASE", raising=False)


def submit(site, command):
    return site.client().create_job(NewJob(tasks=[TaskSpec(command, workdir=str(site.work))])).job_id


def refusal(site, url, *more, **options):
    return site.packhorse("head", "--setup-only", "--database", url, *more, status=1, **options).stderr


def test_a_cluster_moves_whole_and_its_backup_restores_to_sqlite(site):
    url, folder = postgres.shared_server().new_database(), site.system_dir() / "head"
    site.start_head(TaskRetryCount=7).start_node("node1")
    token = site.client().create_token("root")
    done, held = submit(site, "echo kept"), submit(site, f"echo $$ >> held; {until_file('go')}")
    site.client().wait(done, 60)
    wait_until(lambda: site.lines("held"), "the task")
    before = list(site.client().jobs(JobFilter()))
    site.stop()

    assert "no longer used" in site.packhorse("head", "--database", url, "--setup-only").stderr
    assert not (folder / "packhorse.db").exists()
    site.start_head()
    assert list(site.client().jobs(JobFilter())) == before
    assert "kept" in site.task("view", f"{done}.1", f"/scheduler:{site.address}", env={"PACKHORSE_TOKEN": token}).stdout
    (site.work / "go").touch()
    assert [site.client().wait(job, 60).state for job in (held, submit(site, "true"))] == ["Finished"] * 2
    assert len(site.lines("held")) == 1

    site.packhorse("backup", site.work / "backup.tar")
    before = list(site.client().jobs(JobFilter()))
    site.stop()
    assert "holds no cluster" in refusal(site, postgres.shared_server().new_database())
    folder.rename(folder.with_name("aside"))
    assert "only into an empty one" in refusal(site, url, "--restore", site.work / "backup.tar")
    site.packhorse("head", "--restore", site.work / "backup.tar", "--setup-only")
    site.start_head()
    assert (list(site.client().jobs(JobFilter())), (folder / "packhorse.db").exists()) == (before, True)
    assert site.client().parameters()["TaskRetryCount"] == "7"


def test_a_database_that_will_not_do_is_refused_and_nothing_is_lost(site):
    server = postgres.shared_server()
    taken, foreign = server.new_database(), server.new_database()
    server.execute("CREATE TABLE jobs (id int)", foreign)
    site.packhorse("head", "--setup-only", "--database", taken, env={"PACKHORSE_SYSTEM_DIR": str(site.system_dir("b"))})
    site.setup_head()
    assert "postgresql://USER@" in refusal(site, "mysql://127.0.0.1/x")
    said = refusal(site, f"postgresql://packhorse:hunter2@127.0.0.1:{server.port}/missing")
    assert "does not exist" in said and "command line" in said and "hunter2" not in said
    assert "has one of its own" in refusal(site, taken)
    assert "not empty" in refusal(site, foreign)
    ascii_only = server.new_database("TEMPLATE template0 ENCODING 'SQL_ASCII' LOCALE_PROVIDER libc")
    assert "server_encoding" in refusal(site, ascii_only)
    site.start_head()
    assert (site.system_dir() / "head" / "packhorse.db").exists()

"""What the tests of HPC Pack's commands and of its job model have in common."""

from contextlib import closing, suppress

from packhorse.client.calls import Client
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.model.api import JobFilter, JobStop
from packhorse.model.errors import WrongState
from packhorse.model.spec.states import JobState
from packhorse.slurm import ids
from tests.support.cluster import fields, wait_until


def write_script(path, body, first_line="#!/bin/sh\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{first_line}{body}\n")
    path.chmod(0o755)
    return path


def wait_for_lines(cluster, name, count=1):
    wait_until(lambda: len(cluster.lines(name)) >= count, f"{count} lines in {name}")
    return cluster.lines(name)


def submit_tasks(cluster, *tasks, job=()):
    """`job new` with the flags in `job`, `job add` with each list of words, and `job submit`."""
    job_id = cluster.new(*job)
    for words in tasks:
        cluster.add(job_id, *words)
    cluster.job("submit", f"/id:{job_id}")
    return job_id


def outputs(cluster, job_id):
    """What each run of a job wrote, once the job is Finished."""
    cluster.wait(job_id)
    return [result.output.decode() for result in cluster.results(job_id)]


def output_of(cluster, *words):
    """Submit a job of one run, and return what it wrote."""
    (output,) = outputs(cluster, cluster.submit(*words))
    return output


def job_view(cluster, *words):
    return fields(cluster.job("view", *words).stdout)


def task_view(cluster, *words):
    return fields(cluster.task("view", *words).stdout)


def rows(done):
    """The words of each row of a table, below its two header lines."""
    return [line.split() for line in done.stdout.splitlines()[2:]]


def refusal(command, *words, **options):
    """The error of a command that must fail and print nothing else."""
    done = command(*words, status=1, **options)
    assert done.stdout == ""
    assert done.stderr.startswith("Error: ")
    return done.stderr


def assert_silent(done):
    assert (done.stdout, done.stderr) == ("", "")


def end_all_jobs(cluster):
    live = JobFilter(state=[JobState.QUEUED, JobState.RUNNING, JobState.CANCELING, JobState.FINISHING], folded=True)
    with closing(Client(LocalEndpoint(Home(str(cluster.home))))) as client:
        for job in list(client.jobs(live)):
            with suppress(WrongState):  # It may have ended meanwhile.
                ids.act(client, job, "POST", "/cancel", JobStop(force=True))
            assert client.wait(job.id, 60).state.ended

"""Real filter programs, run by a real head."""

import asyncio
import os
import pwd
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from packhorse.client.calls import Client
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.head.filters.workers import FilterWorkers
from packhorse.model import api
from packhorse.model.errors import Rejected, WrongState
from packhorse.model.protocol.filters import FilterOutcome, FilterRun
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.model.spec.values import Resources
from tests.support.cluster import RealCluster, is_alive, until_file, wait_until
from tests.support.site import Site

EXAMPLE = Path(__file__).parents[2] / "examples/filters/require-project"


class Bench:
    def __init__(self, cluster):
        self.cluster, self.work, self.lines = cluster, cluster.work, cluster.lines
        self.client = Client(LocalEndpoint(Home(str(cluster.home))))

    def use(self, kind, script, seconds=60):
        """In the script, $name is the job's name."""
        path = self.work / kind
        name = r"""name=$(sed -n 's/.*<Job [^>]* Name="\([^"]*\)".*/\1/p' "$1")"""
        path.write_text(f"#!/bin/sh\ncd {self.work}\n{name}\n{script}\n")
        path.chmod(0o755)
        self.client.set_parameters({f"{kind}FilterProgram": str(path), f"{kind}FilterTimeout": str(seconds)})

    def submit(self, *commands, key=None, array=None, **spec):
        tasks = [TaskSpec(command, workdir=str(self.work)) for command in commands or ["true"]]
        return self.client.create_job(api.NewJob(spec=JobSpec(**spec), tasks=tasks, array=array), key).job_id

    def ending(self, job_id):
        return self.client.wait(job_id, 60).state

    def await_reason(self, job_id, words):
        wait_until(lambda: words in self.client.job(job_id, explain=True).pending_reason, f"a reason with {words!r}")

    def reset(self):
        for job in self.client.jobs(api.JobFilter()):
            if not job.state.ended:
                with suppress(WrongState):  # It may have ended meanwhile.
                    self.client.stop_job(job.id, "cancel", api.JobStop(force=True))
                self.ending(job.id)
        self.client.set_parameters({"SubmissionFilterProgram": "", "ActivationFilterProgram": ""})
        self.client.close()


@pytest.fixture(scope="module")
def two_cores(tmp_path_factory):
    cluster = RealCluster(tmp_path_factory.mktemp("filters"))
    yield cluster.up(cores=2)
    cluster.close()


@pytest.fixture
def bench(two_cores, tmp_path):
    two_cores.work = tmp_path
    bench = Bench(two_cores)
    yield bench
    bench.reset()


def test_a_submission_filter_sees_the_job_in_a_private_file_and_a_clean_environment(bench):
    bench.use("Submission", 'echo "$# $name $(stat -c %a "${1%/*}")" > seen; echo "$1" > path; env > env')
    assert bench.ending(bench.submit(name="hello")) == "Finished"
    assert bench.lines("seen") == ["1 hello 700"]
    assert not Path(bench.lines("path")[0]).parent.exists()
    assert not any(line.startswith("PYTEST") for line in bench.lines("env"))


def test_tasks_and_changes_that_come_after_submission_pass_the_filter_too(bench):
    bench.use(
        "Submission", 'grep -q forbidden "$1" && { echo Not here; exit 2; }; sed -i "s/echo old/echo new/" "$1"; exit 1'
    )
    job = bench.submit(until_file("go"))
    for words in (("add", job, "touch forbidden"), ("modify", job, "/jobname:forbidden")):
        assert "Not here" in bench.cluster.packhorse("job", *words, status=1).stderr
    with ThreadPoolExecutor(3) as threads:
        late = TaskSpec("echo old >> said", workdir=str(bench.work))
        assert {receipt.task_id for receipt in threads.map(bench.client.add_task, [job] * 3, [late] * 3)} == {2, 3, 4}
    (bench.work / "go").touch()
    assert (bench.ending(job), bench.client.job(job).spec.name, bench.lines("said")) == ("Finished", "", ["new"] * 3)


@pytest.mark.parametrize(("code", "said"), [(0, "old"), (1, "new")])
def test_an_edit_of_a_command_line_counts_only_with_exit_code_1(bench, code, said):
    bench.use("Submission", f'sed -i "s/echo old/echo new/" "$1"; exit {code}')
    assert bench.ending(bench.submit("echo old > said")) == "Finished"
    assert bench.lines("said") == [said]


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("yes | head -c 9000000; echo Over budget >&2; exit 2", "exited with code 2. Last output: .*Over budget$"),
        ("echo KeyError: Project >&2; exit 1", "failed with code 1, and edited nothing. Last output: KeyError"),
        ("kill -9 $$", "gave no answer: killed by signal 9"),
        ('echo "<Job" > "$1"; exit 1', "The job file that it left cannot be used"),
        ('rm "$1"; mkfifo "$1"; exit 1', "left no job file"),
    ],
)
def test_a_refusal_fails_the_job_and_is_told_again_to_a_repeated_request(bench, script, reason):
    bench.use("Submission", f"echo >> runs; {script}")
    for _ in range(2):
        with pytest.raises(Rejected, match=reason) as refusal:
            bench.submit(key=script)
    assert (bench.ending(refusal.value.job_id), len(bench.lines("runs"))) == ("Failed", 1)


def test_submitting_and_requeueing_an_existing_job_wait_for_the_filter_too(bench):
    bench.use("Submission", "test -e approved || exit 7")
    job = bench.client.create_job(api.NewJob(spec=JobSpec(), tasks=[TaskSpec("true")], submit=False)).job_id
    for action in ("submit", "requeue"):
        with pytest.raises(Rejected, match="code 7"):
            bench.client.act_on_job(job, action)
    (bench.work / "approved").touch()
    assert bench.client.act_on_job(job, "requeue").notes == []
    assert bench.ending(job) == "Finished"


def test_a_filter_that_runs_out_of_time_refuses_and_leaves_no_process(bench):
    bench.use("Submission", "(setsid sleep 600 & echo $! > pid); sleep 600", seconds=0.7)
    with pytest.raises(Rejected, match=r"took more than 0\.7 s"):
        bench.submit()
    assert not is_alive(int(bench.lines("pid")[0]))


def test_a_program_that_cannot_run_is_reported_when_it_is_set_and_refuses_if_it_goes_later(bench):
    done = bench.cluster.cluscfg("setparams", f"ActivationFilterProgram={bench.work}/absent", status=1)
    assert "absent does not exist" in done.stderr
    bench.use("Submission", "true")
    (bench.work / "Submission").unlink()
    with pytest.raises(Rejected, match="does not exist"):
        bench.submit()


def test_an_array_is_filtered_once_and_delays_no_other_job(bench):
    bench.use("Submission", f'[ "$name" = slow ] || exit 0; echo >> begun; {until_file("go")}')
    with ThreadPoolExecutor() as pool:
        try:
            array = pool.submit(bench.submit, name="slow", array=api.Array(indices=list(range(12))))
            wait_until(lambda: bench.lines("begun"))
            assert (bench.ending(bench.submit(name="quick")), array.done()) == ("Finished", False)
        finally:
            (bench.work / "go").touch()
    assert {bench.ending(array.result() + offset) for offset in range(12)} == {"Finished"}
    assert len(bench.lines("begun")) == 1


def test_a_head_that_is_killed_takes_its_filter_along_and_asks_again(bench):
    first_time = 'echo "$1" > path; setsid sleep 600 & echo "$$ $!" > pids; wait'
    bench.use("Submission", f"if [ -e pids ]; then echo Second thoughts; exit 3; fi; {first_time}")
    with ThreadPoolExecutor() as pool:
        submission = pool.submit(bench.submit)
        pids = wait_until(lambda: bench.lines("pids"))[0].split()
        bench.cluster.kill()
        wait_until(lambda: not any(is_alive(int(pid)) for pid in pids), "the filter to end")
        wait_until(lambda: not Path(bench.lines("path")[0]).parent.exists(), "its files to go")
        bench.cluster.packhorse("up")
        with pytest.raises(Rejected, match="Second thoughts"):
            submission.result()


def test_the_example_demands_a_project_and_supplies_a_run_time(bench):
    bench.client.set_parameters({"SubmissionFilterProgram": str(EXAMPLE)})
    assert "Name a project" in bench.cluster.job("submit", "true", status=1).stderr
    assert bench.client.job(bench.submit(project="p")).spec.runtime == 86_400
    assert bench.client.job(bench.submit(project="p", runtime=60)).spec.runtime == 60


def test_an_activation_filter_gets_five_arguments(bench):
    bench.use("Activation", 'echo "$name $*" > seen')
    assert bench.ending(bench.submit(name="wide", resources=Resources(min=2, max=2))) == "Finished"
    name, path, scheduler_pass, index, backfill, count = bench.lines("seen")[0].split()
    assert (name, path[-4:], backfill, count) == ("wide", ".xml", "false", "2")
    assert scheduler_pass.isdigit() and index.isdigit()


def test_exit_code_1_blocks_the_queue(bench):
    bench.use("Activation", '[ "$name" != first ]')
    first = bench.submit(name="first")
    bench.await_reason(first, "exited with code 1")
    second = bench.submit()
    bench.await_reason(second, f"blocked the queue until job {first}")
    bench.client.stop_job(first, "cancel", api.JobStop())
    assert bench.ending(second) == "Finished"


@pytest.mark.parametrize(
    ("answer", "reason", "kept"), [("exit 2", "code 2", 1), ("exit 9", "code 9", 0), ("sleep 600", "took more", 0)]
)
def test_other_jobs_pass_one_that_may_not_start_and_only_code_2_keeps_its_cores(bench, answer, reason, kept):
    bench.use("Activation", f'[ "$name" != first ] || {answer}', seconds=1)
    first = bench.submit(name="first")
    bench.await_reason(first, reason)
    assert sum(bench.client.job(first).allocation.values()) == kept
    assert (bench.ending(bench.submit()), bench.client.job(first).state) == ("Finished", "Queued")


@pytest.mark.parametrize(("script", "minutes"), [("", 15), ("job modify $CCP_JOBID /holduntil:120 || exit 4", 120)])
def test_exit_code_3_holds_a_job_for_the_default_time_or_for_what_the_filter_set(bench, script, minutes):
    bench.use("Activation", f"{script}\nexit 3")
    job = bench.submit()
    bench.await_reason(job, "code 3")
    held = bench.client.job(job)
    assert abs(held.spec.hold_until - datetime.now(UTC) - timedelta(minutes=minutes)) < timedelta(minutes=2)
    assert (held.state, held.allocation) == ("Queued", {})


def test_exit_code_4_fails_the_job(bench):
    bench.use("Activation", "echo No licence; exit 4")
    job = bench.client.wait(bench.submit(), 60)
    assert (job.state, job.start_time) == ("Failed", None)
    assert job.error_message.endswith("No licence")


@pytest.mark.parametrize(("code", "cores"), [(0, 2), (1, 1)])
def test_a_running_job_grows_only_if_the_filter_agrees(bench, code, cores):
    bench.use("Activation", f"""grep -q 'State="Running"' "$1" || exit 0; echo $5 >> asked; exit {code}""")
    task = f"echo >> running; {until_file('go')}"
    job = bench.submit(task)
    wait_until(lambda: bench.lines("running"))
    bench.client.add_task(job, TaskSpec(task, workdir=str(bench.work)))
    assert wait_until(lambda: bench.lines("asked"))[0] == "1"
    wait_until(lambda: len(bench.lines("running")) == cores)
    if code:
        assert bench.ending(bench.submit()) == "Finished"
    assert sum(bench.client.job(job).allocation.values()) == cores


def test_a_filter_runs_as_slurmctlduser_and_may_still_change_its_job():
    site = Site()
    try:
        user, program = site.add_user("filters"), site.work / "filter"
        program.write_text("#!/bin/sh\njob modify $CCP_JOBID /progressmsg:$(id -un) || exit 2\n")
        os.chmod(program, 0o755)
        site.start_head(SlurmctldUser=user, SubmissionFilterProgram=program, DisableResourceValidation=True)
        assert site.client().job(site.submit("true")).spec.progress_message == user
    finally:
        site.close()


def test_several_programs_run_in_turn_on_each_others_edits_until_one_objects(tmp_path):
    def programs(*scripts):
        for number, script in enumerate(scripts):
            (path := tmp_path / f"filter{number}").write_text(f"#!/bin/sh\n{script}\n")
            path.chmod(0o755)
            yield str(path)

    async def run_filters(*scripts):
        workers = FilterWorkers(
            [sys.executable, "-c", "from packhorse.daemons.filter_worker import main; main()"], os.environ
        )
        try:
            return await workers.run(FilterRun(b"job\n", tuple(programs(*scripts)), (), 60, True, {}, ""), "")
        finally:
            await workers.close()

    edits = 'echo a >> "$1"; exit 1', 'echo unannounced >> "$1"', 'echo b >> "$1"; exit 1', "true"
    assert asyncio.run(run_filters(*edits)) == FilterOutcome(1, document=b"job\na\nb\n")
    assert asyncio.run(run_filters(edits[0], "exit 5", "exit 6")).exit_code == 5


def test_a_filter_worker_that_is_signalled_as_it_leaves_says_nothing():
    line = "import atexit, signal; atexit.register(signal.raise_signal, signal.SIGTERM)\n"
    line += "from packhorse.daemons.filter_worker import main; main()"
    words = [sys.executable, "-c", line, pwd.getpwuid(os.getuid()).pw_name]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")

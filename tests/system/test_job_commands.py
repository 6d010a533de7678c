"""`packhorse jobs`, `show`, `why`, `wait`, `logs`, `cancel`, `shims` and `completion`, and the progress bar."""

import json
import os
import pty
import re
import select
import signal
import termios
from contextlib import closing, suppress

import pytest

from packhorse import Resources, TaskSpec
from packhorse.model.commands import TOOLS
from tests.support.cluster import is_alive, needs_program, until_file, wait_until


def detach(cluster, script, *options):
    return int(cluster.packhorse("run", "--detach", *options, "--", "sh", "-c", script).stdout)


def as_json(cluster, *words, **options):
    return json.loads(cluster.packhorse(*words, "--json", **options).stdout)


def test_wait_exits_by_how_the_job_ended(shared):
    good, bad, endless = detach(shared, "true"), detach(shared, "exit 9"), detach(shared, "sleep 1000")
    done = shared.packhorse("wait", good)
    assert (done.stdout, done.stderr) == ("", "")
    assert "Exit code 9" in shared.packhorse("wait", bad, status=1).stderr
    assert as_json(shared, "wait", endless, "--timeout", 0.2, status=124)["state"] == "Running"
    shared.packhorse("cancel", endless, "--message", "wrong input")
    assert "wrong input" in shared.packhorse("wait", endless, status=1).stderr


def test_why_says_what_a_job_waits_for(shared):
    hog = detach(shared, until_file("go"), "--sweep", "1-6")
    wait_until(lambda: shared.info(hog).counts.running == 6)
    queued, child, draft = detach(shared, "true"), shared.submit(f"/parentjobids:{hog}", "true"), shared.new()
    assert shared.packhorse("why", hog).stdout == f"Job {hog} is Running. Its tasks: 6 running.\n"
    assert "is Queued. It needs 1 core; of 3 nodes, 3 are busy." in shared.packhorse("why", queued).stdout
    assert f"parent job {hog}" in as_json(shared, "why", child)["explanation"]
    assert f"job submit /id:{draft}" in shared.packhorse("why", draft).stdout
    (shared.work / "go").touch()
    shared.packhorse("cancel", draft)
    shared.wait(queued)
    shared.wait(child)
    assert re.fullmatch(rf"Job {hog} is Finished\. It ran for \S+: 6 finished\.\n", shared.packhorse("why", hog).stdout)


def test_jobs_lists_the_newest_first_and_filters(shared):
    good = detach(shared, "true", "--name", "listed [bold]\x1b[2J", "--sweep", "1-3")
    bad = detach(shared, "false", "--name", "listed too")
    shared.wait(good)
    shared.wait(bad, "Failed")
    rows = [re.split(" {2,}", line) for line in shared.packhorse("jobs", "--name", "listed*").stdout.splitlines()]
    assert [row[:4] for row in rows] == [
        ["Id", "State", "Name", "Done"],
        [str(bad), "Failed", "listed too", "0/1"],
        [str(good), "Finished", "listed [bold]\\x1b[2J", "3/3"],
    ]
    assert [job["id"] for job in as_json(shared, "jobs", "--name", "listed*", "--state", "finished")] == [good]
    assert [job["id"] for job in as_json(shared, "jobs", "--limit", 2)] == [bad, good]
    assert len(as_json(shared, "jobs", "--all", "--limit", 1)) == bad
    assert shared.packhorse("jobs", "--name", "absent").stdout == "No job matches.\n"


def test_show_gives_the_job_its_tasks_and_its_failures(shared):
    (shared.work / "list").write_bytes(b"good\nbad\xff\n")
    job_id = detach(shared, "[ {} = good ]", "--each-line", "list", "--name", "shown")
    shared.wait(job_id, "Failed")
    rows = [re.split(" {2,}", line.strip()) for line in shared.packhorse("show", job_id).stdout.splitlines()]
    assert rows[:3] == [["Job", str(job_id)], ["Name", "shown"], ["State", "Failed"]]
    task = rows[rows.index(["Use", "Asked", "Used"]) - 2]
    assert task[:3] + task[4:] == [f"{job_id}.1", "Failed", "1 finished, 1 failed", "sh -c '[ {} = good ]'"]
    shown = as_json(shared, "show", job_id)
    assert (shown["counts"]["failed"], shown["tasks"][0]["spec"]["command"]) == (1, ["sh", "-c", "[ {} = good ]"])
    assert [(run["input"], run["exit_code"]) for run in as_json(shared, "show", job_id, "--failed")] == [
        ("bad\udcff", 1)
    ]
    failed = shared.packhorse("show", job_id, "--failed").stdout.splitlines()[1].split()
    assert failed[:6] == [f"{job_id}.1.2", "2", "bad\\xff", "Exit", "code", "1"]


def test_logs_prints_a_job_or_one_run_of_it(shared):
    job_id = detach(shared, "echo out{}; echo err{} >&2", "--sweep", "1-3")
    shared.wait(job_id)
    assert sorted(shared.packhorse("logs", job_id).stdout.split()) == ["out1", "out2", "out3"]
    one = shared.packhorse("logs", f"{job_id}.1.2")
    assert (one.stdout, one.stderr) == ("out2\n", "err2\n")
    assert "no task" in shared.packhorse("logs", f"{job_id}.2", status=1).stderr


def test_a_job_with_nothing_to_show_says_so_and_names_its_output_files(shared):
    job_id = detach(shared, "echo result", "--output-dir", "kept")
    shared.wait(job_id)
    logs = shared.packhorse("logs", job_id)
    assert (logs.stdout, logs.stderr) == (
        "",
        f"Note: task {job_id}.1 sends its output to kept/1.out in {shared.work}\n",
    )
    assert shared.packhorse("show", job_id, "--failed").stdout == f"No run of job {job_id} has failed.\n"


def test_a_failure_is_quoted_by_its_last_words_and_tables_have_no_padding_at_the_end(shared):
    job_id = detach(shared, "echo no such solver; echo -----; false")
    assert "Last output: no such solver\n" in shared.packhorse("wait", job_id, status=1).stderr
    assert shared.packhorse("show", job_id, "--failed").stdout.splitlines()[0].split(" ")[-1] == "Why"


def test_logs_follows_several_runs_in_whole_lines_until_the_job_ends(shared):
    script = f"echo a{{}}; printf b; touch began{{}}; {until_file('go')}; echo {{}}"
    job_id = detach(shared, script, "--sweep", "1-2")
    wait_until(lambda: len(list(shared.work.glob("began?"))) == shared.info(job_id).counts.running == 2)
    with shared.started("packhorse", "logs", "-f", job_id) as command:
        try:
            assert sorted(command.stdout.readline() for _ in range(2)) == [b"a1\n", b"a2\n"]
        finally:
            (shared.work / "go").touch()
        assert sorted(command.stdout.read().split()) == [b"b1", b"b2"]
        assert command.wait(60) == 0


def test_a_later_runs_output_never_lands_in_the_middle_of_a_line(shared, api):
    hog = api.submit(TaskSpec(until_file("go"), resources=Resources(5, 5)))
    wait_until(lambda: hog.info().counts.running)
    job = api.submit(TaskSpec(f"printf 'first\\nhal'; {until_file('end')}; echo ves"), TaskSpec("echo other"))
    with shared.started("packhorse", "logs", "-f", job.id) as command:
        lines = []
        for name in ("go", "end"):
            lines.append(command.stdout.readline())
            (shared.work / name).touch()
        assert [*lines, command.stdout.read()] == [b"first\n", b"other\n", b"halves\n"]
    hog.wait(60)


def test_ctrl_c_stops_following_and_neither_cancels_the_job_nor_looks_like_its_failure(shared):
    job_id = detach(shared, f"echo started; {until_file('go')}")
    with shared.started("packhorse", "logs", "-f", job_id) as command:
        assert command.stdout.readline() == b"started\n"
        command.send_signal(signal.SIGINT)
        command.wait(60)
    (shared.work / "go").touch()
    shared.wait(job_id)
    assert command.returncode == 130


def test_cancel_acts_on_every_job_that_it_can_and_names_the_rest(shared):
    job_ids = [detach(shared, "echo $$ >> pids; exec sleep 1000") for _ in range(2)]
    wait_until(lambda: len(shared.lines("pids")) == 2)
    assert "no job 999999" in shared.packhorse("cancel", "--force", job_ids[0], 999999, job_ids[1], status=1).stderr
    for job_id in job_ids:
        shared.wait(job_id, "Canceled")
    assert not any(is_alive(int(pid)) for pid in shared.lines("pids"))


@pytest.mark.parametrize("command", ["show", "why", "wait", "logs", "retry"])
def test_an_unknown_job_is_one_line_of_error(shared, command):
    assert shared.packhorse(command, 999999, status=1).stderr == "Error: There is no job 999999.\n"


@pytest.mark.parametrize(("words", "meant"), [(["stauts"], "status"), (["jobs", "--jsno"], "--json")])
def test_a_mistyped_word_suggests_the_right_one(shared, words, meant):
    assert re.search(f"Did you mean.*{meant}", shared.packhorse(*words, status=2).stderr)


def test_shims_run_the_commands_under_their_bare_names_and_replace_no_other_program(shared):
    folder = shared.work / "my bin"
    for _ in ("written", "written again"):
        shared.packhorse("shims", folder)
    assert sorted(os.listdir(folder)) == sorted(TOOLS) and {"job", "node", "sbatch"} <= TOOLS.keys()
    assert "node2 returns 0" in shared.run(folder / "clusrun", "/nodes:node2", "true").stdout
    job_id = int(shared.run(folder / "job", "submit", "echo", "by shim").stdout.split()[-1].rstrip("."))
    shared.wait(job_id)
    assert "by shim" in shared.run(folder / "task", "view", f"{job_id}.1").stdout
    (folder / "task").write_text("mine")
    assert "another program" in shared.packhorse("shims", folder, status=1).stderr
    assert (folder / "task").read_text() == "mine"


def complete(cluster, line):
    script = """
        eval "$(packhorse completion bash)"
        COMP_WORDS=(packhorse "$@") COMP_CWORD=$#
        read -r _ function _ < <(complete -p packhorse | grep -o -e '-F .*')
        $function packhorse
        echo "${COMPREPLY[@]}"
    """
    return cluster.run(needs_program("bash"), "-c", script, "bash", *line.split(" ")).stdout.split()


def test_bash_completes_commands_options_and_job_ids(shared):
    job_id = detach(shared, "true", "--name", "two\nlines, with a comma")
    shared.wait(job_id)
    assert complete(shared, "re") == ["release", "report", "results", "resume", "retry"]
    assert complete(shared, "run --ea") == ["--each", "--each-line"]
    assert complete(shared, "show ")[0] == str(job_id)


def test_completion_starts_no_cluster(cluster):
    assert (complete(cluster, "show "), cluster.home.exists()) == ([], False)


class Terminal:
    """A command on a pseudo-terminal of 100 columns."""

    def __init__(self, cluster, *words):
        self._master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (24, 100))
        env = {"TERM": "xterm", "COLUMNS": "100"}
        self.process = cluster.popen(*words, env=env, stdin=slave, stdout=slave, stderr=slave)
        os.close(slave)
        self.raw = b""

    def shows(self, pattern):
        def look():
            with suppress(OSError):  # Its last process has gone.
                while select.select([self._master], [], [], 0)[0]:
                    self.raw += os.read(self._master, 65536)
            return re.search(pattern, re.sub(r"\x1b\[[\d;?]*\w", "", self.raw.decode(errors="replace")))

        return wait_until(look, f"the terminal to show {pattern}")

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._master)


def test_the_progress_bar_shows_the_rate_and_the_time_left_and_gives_the_cursor_back(shared):
    script = f"{until_file('go{}')}; echo out{{}}; [ {{}} != 2 ]"
    with closing(Terminal(shared, "packhorse", "run", "--sweep", "1-4", "--", "sh", "-c", script)) as terminal:
        for index in range(4):
            terminal.shows(rf"Job \d+ .*{index}/4 {4 - index} running")
            if index == 3:
                terminal.shows(r"3/4 1 running, 1 failed, [\d.]+/(s|min), \S+ left")
            (shared.work / f"go{index + 1}").touch()
        terminal.shows(r"(?s)out1\r\n.*out2\r\n.*out3\r\n.*out4\r\n.*index 2: Exit code 1")
        assert terminal.process.wait(60) == 1
    assert terminal.raw.rindex(b"\x1b[?25h") > terminal.raw.rindex(b"\x1b[?25l")

"""srun and its streams, on a real cluster."""

import os
import pty
import select
import signal
import subprocess
import termios
from contextlib import contextmanager

import psutil
import pytest

from packhorse.model.api import JobFilter
from tests.slurm.test_commands import client_of, sbatch
from tests.support.cluster import is_alive, until_file, wait_until


def srun(cluster, *words, **options):
    return cluster.packhorse("srun", *words, **options)


def lines(done):
    return sorted(done.stdout.splitlines())


def last_job(cluster):
    with client_of(cluster) as client:
        return next(client.jobs(JobFilter()))


def script(cluster, name, body):
    (path := cluster.work / name).write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_tasks_are_labelled_and_the_worst_status_is_sruns_and_its_jobs(shared):
    line = 'printf "$SLURM_NTASKS $SLURM_NODEID"; echo oh >&2; exit $SLURM_PROCID'
    done = srun(shared, "-N3", "-l", "sh", "-c", line, status=2)
    assert lines(done) == ["0: 3 0", "1: 3 1", "2: 3 2"]
    assert "1: oh\n" in done.stderr
    assert ": task 2: Exited with exit code 2\n" in done.stderr
    assert shared.wait(last_job(shared).id, "Failed").exit_status == 2 * 256
    assert not list(shared.home.glob("**/streams/*"))


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["sh", "-c", "kill -9 $$"], 137, "task 0: Killed"),
        (["nosuch"], 2, "cannot run nosuch"),
        (["-K", "-n2", "sh", "-c", "[ $SLURM_PROCID = 0 ] && exit 4; sleep 600"], 137, "exit code 4"),
        (["--mpi=lam", "true"], 1, "Invalid MPI type"),
        (["--multi-prog", "true"], 1, "Unable to open configuration file true"),
        (["-r1", "-wnode1", "true"], 1, "--relative not allowed with -w"),
        (["--jobid=99999", "true"], 1, "Unable to create step for job 99999"),
        (["-o", "/dev/null/out", "true"], 1, "Could not open stdout file"),
        ([], 1, "No command given"),
    ],
)
def test_failures_have_slurms_status_and_say_why(shared, words, status, message):
    assert message in srun(shared, *words, status=status).stderr


def test_input_goes_to_every_task_or_to_those_chosen(shared):
    data = os.urandom(5 * 2**20)
    assert os.fsencode(srun(shared, "cat", stdin=data).stdout) == data
    assert lines(srun(shared, "-n3", "wc", "-c", stdin=data)) == [str(len(data))] * 3
    (shared.work / "in").write_text("abc")
    for choice, counts in (("1", ["0: 0", "1: 2"]), ("none", ["0: 0", "1: 0"]), ("in", ["0: 3", "1: 3"])):
        assert lines(srun(shared, "-n2", "-l", f"--input={choice}", "wc", "-c", stdin=b"hi")) == counts


def test_tasks_that_share_a_file_keep_each_others_lines(shared):
    line = "echo $SLURM_PROCID"
    for pattern, name in (("all", "all.txt"), ("%n", "0.txt")):
        (shared.work / name).write_text("old\n")
        srun(shared, "-n2", "-N1", "-o", f"{pattern}.txt", "sh", "-c", line)
        srun(shared, "--open-mode=append", "-o", f"{pattern}.txt", "echo", "more")
        assert sorted(shared.lines(name)) == ["0", "1", "more"]
    done = srun(shared, "-n2", "-o", "out-%t", "-e", "1", "sh", "-c", f"{line}; {line} >&2")
    assert (shared.lines("out-0"), shared.lines("out-1"), done.stderr) == (["0"], ["1"], "1\n")


def test_a_reader_that_stalls_holds_the_task_back_and_one_that_leaves_ends_it(shared):
    with shared.started("packhorse", "srun", "sh", "-c", "echo $$; exec yes") as process:
        task = psutil.Process(int(process.stdout.readline()))
        readings = [0]

        def stalled():
            readings.append(task.io_counters().write_chars)
            return len(readings) > 20 and readings[-20] == readings[-1]

        wait_until(stalled, "the task to block")
        assert readings[-1] < 2**20
        assert process.stdout.read(2**23) == b"y\n" * 2**22
        process.stdout.close()
        assert (process.wait(30), process.stderr.read()) == (141, b"")
    assert not is_alive(task.pid)


@pytest.mark.parametrize("way", [signal.SIGINT, signal.SIGTERM, "scancel"])
def test_a_canceled_tasks_last_words_arrive(shared, way):
    line = "trap 'seq 20000; exit 9' TERM; echo ready; sleep 600 & wait"
    with shared.started("packhorse", "srun", "sh", "-c", line) as process:
        assert process.stdout.readline() == b"ready\n"
        job = last_job(shared).id
        shared.packhorse("scancel", job) if way == "scancel" else process.send_signal(way)
        assert process.stdout.read().split() == [b"%d" % number for number in range(1, 20001)]
        assert process.wait(30) == 9
    shared.wait(job, "Canceled")


def test_steps_of_a_batch_script_inherit_its_tasks_and_take_turns_on_its_cores(shared):
    script(shared, "steps", f"""
        srun printenv SLURM_PROCID | sort | xargs
        srun --export=NONE,A=b -n1 --chdir=/ sh -c 'echo $A$B $PWD $SLURM_STEP_ID'
        for n in 1 2; do srun -n1 sh -c "touch began$n; {until_file("go")}" & done
        {until_file("began1")}; {until_file("began2")}
        srun --overlap -n1 echo overlapped
        srun -n1 echo waited 2> note &
        until [ -s note ]; do sleep 0.02; done; touch go; wait
    """)  # fmt: skip
    shared.wait(sbatch(shared, "-n2", "-o", "out", "steps", env={"B": "leak"}))
    assert shared.lines("out") == ["0 1", "b / 1", "overlapped", "waited"]
    assert [line.split()[1] for line in shared.lines("note")] == ["Job", "Step"]


def test_hooks_run_in_slurms_order_and_reach_the_history(cluster):
    cluster.up()
    hook = script(cluster, "hook", "echo $SLURM_SCRIPT_CONTEXT $SLURM_STEP_ID $* | tee -a trace")
    cluster.cluscfg("setparams", f"SrunProlog={hook}", f"SrunEpilog={cluster.work}/hoo*")
    command = "sh", "-c", "echo task >> trace"
    done = srun(cluster, "--task-prolog=hook", "--task-epilog=hook", *command)
    outer = [f"{kind}_srun 0 {' '.join(command)}" for kind in ("prolog", "epilog")]
    assert cluster.lines("trace") == [outer[0], "prolog_task 0", "task", "epilog_task 0", outer[1]]
    assert done.stdout.splitlines() == outer
    assert srun(cluster, "--prolog=none", "--epilog=none", "true").stdout == ""

    script(cluster, "bad", "echo no licence >&2; exit 7")
    assert srun(cluster, "--prolog=bad", "echo", "ran", status=1).stdout == "epilog_srun 0 echo ran\n"
    job = cluster.wait(last_job(cluster).id, "Failed")
    with client_of(cluster) as client:
        history = "\n".join(entry.text for entry in client.history(job.id))
    assert "exit code 7. Last output: no licence" in history
    assert f"SrunEpilog {hook}" in history


class Terminal:
    def __init__(self, master):
        self.master, self._unread = master, b""

    def expect(self, text, typed=b""):
        os.write(self.master, typed)
        while text not in self._unread:
            assert select.select([self.master], [], [], 30)[0], self._unread
            self._unread += os.read(self.master, 4096)
        self._unread = self._unread.partition(text)[2]


@contextmanager
def on_terminal(cluster, *words, **options):
    master, slave = pty.openpty()
    termios.tcsetwinsize(master, (31, 101))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
    try:
        with cluster.started("setsid", "--ctty", "packhorse", *words, **streams, **options) as process:
            yield process, Terminal(master)
    finally:
        os.close(master)
        os.close(slave)


def test_pty_gives_a_terminal_with_a_size_and_job_control_and_restores_sruns_own(shared):
    with on_terminal(shared, "srun", "--pty", "env", "PS1=ready> ", "bash", "--norc") as (process, terminal):
        terminal.expect(b"ready> ")
        terminal.expect(b"31 101", b"stty size < /dev/tty\r")
        assert not termios.tcgetattr(terminal.master)[3] & termios.ICANON
        termios.tcsetwinsize(terminal.master, (40, 90))
        terminal.expect(b"42", b'until [ "$(stty size)" = "40 90" ]; do sleep 0.02; done; echo $((6 * 7))\r')
        terminal.expect(b"56", b"sh -c 'echo $((7 * 8)); exec sleep 600'\r")
        terminal.expect(b"Stopped", b"\x1a")
        terminal.expect(b"72", b"kill -9 %1; sh -c 'echo $((8 * 9)); exec sleep 600'\r")
        terminal.expect(b"ready> ", b"\x03")
        terminal.expect(b"Exited with exit code 130", b"exit\r")
        assert process.wait(30) == 130
        assert termios.tcgetattr(terminal.master)[3] & termios.ICANON


def test_a_signal_gives_up_the_wait_for_cores(shared):
    with shared.started("packhorse", "srun", "--begin=now+1hour", "true", stdout=subprocess.DEVNULL) as process:
        assert b"queued and waiting for resources" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    shared.wait(last_job(shared).id, "Canceled")


def test_a_range_of_nodes_gives_as_many_as_are_free(shared):
    assert lines(srun(shared, "-N1-9", "printenv", "SLURM_NODEID")) == ["0", "1", "2"]
    line = "echo $SLURM_TASKS_PER_NODE; srun -N1-2 -n2 printenv SLURM_NODEID | sort"
    sbatch(shared, "-W", "-N1-3", "-n6", "-o", "out", "--wrap", line)
    assert (shared.work / "out").read_text() == "2(x3)\n0\n1\n"


def test_a_licence_that_nothing_counts_is_refused(shared):
    assert "does not list matlba" in srun(shared, "-L", "matlba", "true", status=1).stderr

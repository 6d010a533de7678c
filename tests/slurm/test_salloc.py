"""salloc, on a real cluster."""

import signal

import pytest

from tests.slurm.test_srun import last_job, on_terminal, srun


def test_the_command_finds_our_srun_and_its_status_is_the_jobs(shared):
    done = shared.packhorse("salloc", "-N2", "sh", "-c", "srun printenv SLURM_NODEID | sort; exit 3", status=3)
    job = shared.wait(last_job(shared).id, "Failed")
    assert (done.stdout, job.exit_status) == ("0\n1\n", 3 * 256)
    assert done.stderr == f"salloc: Granted job allocation {job.id}\nsalloc: Relinquishing job allocation {job.id}\n"


def test_a_command_that_cannot_run_leaves_no_allocation(shared):
    assert "Unable to exec command" in shared.packhorse("salloc", "nosuch", status=1).stderr
    shared.wait(last_job(shared).id, "Canceled")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_the_job_id_alone_reaches_the_cores_until_a_signal_releases_them(shared, number):
    with shared.started("packhorse", "salloc", "-N2", "sh", "-c", "echo $SLURM_JOB_ID; exec sleep 600") as process:
        job = int(process.stdout.readline())
        assert srun(shared, f"--jobid={job}", "printenv", "SLURM_JOB_ID").stdout == f"{job}\n" * 2
        assert "too few cores" in srun(shared, f"--jobid={job}", "-n3", "true", status=1).stderr
        process.send_signal(number)
        assert process.wait(30) == 128 + number
    shared.wait(job, "Failed")


def test_the_shell_outlives_ctrl_c_and_a_background_srun_leaves_it_the_terminal(shared):
    with on_terminal(shared, "salloc", env={"SHELL": "/bin/sh", "PS1": "ready> "}) as (process, terminal):
        terminal.expect(b"ready> ")
        terminal.expect(b"42", b"srun sh -c 'echo $((6 * 7)); exec sleep 600'\r")
        terminal.expect(b"ready> ", b"\x03")
        terminal.expect(b"56", b"srun sh -c 'echo $((7 * 8))' & wait\r")
        terminal.expect(b"Relinquishing", b"exit 0\r")
        assert process.wait(30) == 0
    shared.wait(last_job(shared).id)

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


def test_the_command_is_signalled_when_its_job_ends_and_others_need_not_wait_for_it(shared):
    words = "salloc", "-wnode1", "--exclusive", "-KUSR1", "sh", "-c", "echo $SLURM_JOB_ID; exec sleep 600"
    with shared.started("packhorse", *words) as process:
        job = int(process.stdout.readline())
        done = shared.packhorse("salloc", "-wnode1", "-I0", "true", env={"SLURM_EXIT_IMMEDIATE": "7"}, status=7)
        assert done.stderr.endswith("Unable to allocate resources: Requested nodes are busy\n")
        shared.wait(last_job(shared).id, "Canceled")
        assert f"Job {job + 2} to start at N/A using 1 processors" in srun(shared, "-wnode1", "--test-only").stderr
        shared.packhorse("scancel", job)
        assert process.wait(30) == 128 + signal.SIGUSR1


def test_a_step_may_begin_at_a_later_node_keep_the_jobs_counts_and_not_wait_for_stragglers(shared):
    line = """srun -r1 -n1 printenv SLURMD_NODENAME; scontrol show hostnames | tail -1
    srun -E -N1 -n1 --mem=1G sh -c 'echo $SLURM_NTASKS $SLURM_NNODES $SLURM_STEP_NUM_TASKS'
    srun -W1 sh -c 'exec sleep ${SLURM_PROCID}000'"""
    done = shared.packhorse("salloc", "-N2", "-n2", "sh", "-c", line, status=137)
    relative, second, counts = done.stdout.splitlines()
    assert (relative, counts) == (second, "2 2 1")
    assert "First task exited 1s ago" in done.stderr
    assert "srun: Packhorse ignores --mem\n" in done.stderr


def test_an_allocation_without_a_shell_waits_for_steps_until_it_is_canceled(shared):
    job = int(shared.packhorse("salloc", "-N2", "--no-shell").stderr.split()[-1])
    assert srun(shared, f"--jobid={job}", "printenv", "SLURM_JOB_ID").stdout == f"{job}\n" * 2
    shared.packhorse("scancel", job)
    shared.wait(job, "Canceled")


def test_an_external_launcher_leaves_the_jobs_cores_to_other_steps(shared):
    done = shared.packhorse("salloc", "-n1", "srun", "--external-launcher", "srun", "-I5", "echo", "inner")
    assert done.stdout == "inner\n"

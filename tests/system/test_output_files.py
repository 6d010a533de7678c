"""Output that goes to files is whole, however many runs and attempts name them."""

import os
import signal

from tests.support.cluster import until_file, wait_until


def test_subtasks_that_name_one_file_keep_all_their_lines_whole_and_nothing_older(shared):
    (shared.work / "all").write_text("stale\n")
    line = "printf '%s ' *; sleep 0.01; seq -s, 3000; echo error * >&2"
    shared.wait(shared.submit("/parametric:1-30", "/stdout:all", "/stderr:errors", line))
    assert sorted(shared.lines("all")) == sorted(f"{n} {','.join(map(str, range(1, 3001)))}" for n in range(1, 31))
    assert sorted(shared.lines("errors")) == sorted(f"error {n}" for n in range(1, 31))


def test_a_shared_file_is_emptied_even_if_the_first_subtask_lacks_its_input(shared):
    (shared.work / "all").write_text("stale\n")
    (shared.work / "in2").write_text("new\n")
    shared.wait(shared.submit("/parametric:1-2", "/stdin:in*", "/stdout:all", "cat"), "Failed")
    assert shared.lines("all") == ["new"]


def test_a_shared_file_shows_a_long_runs_lines_while_it_runs(shared):
    job = shared.submit("/parametric:1-2", "/stdout:all", f"echo *; {until_file('go')}")
    wait_until(lambda: sorted(shared.lines("all")) == ["1", "2"])
    (shared.work / "go").touch()
    shared.wait(job)


def test_a_run_fails_if_its_share_of_a_file_cannot_be_written(shared):
    (shared.work / "all").symlink_to("/proc/self/oom_score")  # A regular file that takes no data.
    shared.wait(job := shared.submit("/parametric:1-2", "/stdout:all", "echo *"), "Failed")
    assert all("all" in run.error_message for run in shared.results(job))


def test_the_elements_of_an_array_that_name_one_file_keep_all_their_lines(shared):
    (shared.work / "all").write_text("stale\n")
    shared.packhorse("sbatch", "-W", "-a", "1-8", "-o", "all", "--wrap", "echo $SLURM_ARRAY_TASK_ID")
    assert sorted(shared.lines("all")) == list("12345678")


def test_a_lost_attempt_cannot_write_to_its_successors_file(cluster):
    cluster.up(nodes=2, cores=1, HeartbeatInterval=0.2, InactivityCount=5)
    first = f"echo old; echo $PACKHORSE_NODE > node; {until_file('go')}; seq 100; touch written; sleep 1000"
    job = cluster.submit("/stdout:out", f"if [ $CCP_RETRY_COUNT = 0 ]; then {first}; else echo new; fi")
    manager = cluster.pid(wait_until(lambda: cluster.lines("node"))[0])
    (cluster.work / "out").chmod(0o604)
    os.kill(manager, signal.SIGSTOP)
    try:
        cluster.wait(job)
        (cluster.work / "go").touch()
        wait_until((cluster.work / "written").exists)
    finally:
        os.kill(manager, signal.SIGCONT)
    assert (cluster.lines("out"), (cluster.work / "out").stat().st_mode & 0o777) == (["new"], 0o604)

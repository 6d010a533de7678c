"""Changing and stopping what has been submitted: `job modify`, `cancel`, `finish`, `requeue`, and `task`'s verbs."""

import pytest

from tests.hpcpack.helpers import assert_silent, job_view, refusal, submit_tasks, task_view, wait_for_lines
from tests.support.cluster import is_alive, until_file, wait_until

WAITS = f"echo $$ >> pids; {until_file('go')}"


def states(cluster, job):
    return [result.state for result in cluster.results(job)]


def one_running_and_one_queued(cluster):
    job = submit_tasks(cluster, [WAITS], ["true"], job=["/numcores:1"])
    return job, int(wait_for_lines(cluster, "pids")[0])


@pytest.mark.parametrize(
    ("words", "state", "task_states"),
    [
        (["cancel"], "Canceled", ["Failed", "Canceled"]),
        (["cancel", "/force"], "Canceled", ["Failed", "Canceled"]),
        (["finish"], "Finished", ["Finished", "Canceled"]),
    ],
)
def test_stopping_a_job_ends_its_processes_and_keeps_the_message(shared, words, state, task_states):
    job, pid = one_running_and_one_queued(shared)
    assert_silent(shared.job(*words, job, "/message:", "bad mesh"))
    assert shared.wait(job, state).error_message.endswith(": bad mesh")
    assert not is_alive(pid)
    assert states(shared, job) == task_states


@pytest.mark.parametrize(("verb", "state"), [("cancel", "Canceled"), ("finish", "Finished")])
def test_a_graceful_stop_lets_running_tasks_end_and_starts_no_more(shared, verb, state):
    job, pid = one_running_and_one_queued(shared)
    assert_silent(shared.job(verb, job, "/graceful"))
    assert is_alive(pid)
    (shared.work / "go").touch()
    shared.wait(job, state)
    assert [(run.state, run.exit_code) for run in shared.results(job)] == [("Finished", 0), ("Canceled", None)]


def test_requests_that_do_not_suit_the_jobs_state_are_refused(shared):
    job = shared.new()
    assert "both by force and gracefully" in refusal(shared.job, "cancel", job, "/force", "/graceful")
    for verb in ("finish", "requeue"):
        assert f"Job {job} is Configuring" in refusal(shared.job, verb, job)
    shared.job("cancel", job, "/scheduler:")
    assert shared.info(job).state == "Canceled"
    done = shared.wait(shared.submit("true")).id
    for verb in ("cancel", "requeue"):
        assert f"Job {done} is Finished" in refusal(shared.job, verb, done)


def test_a_job_or_task_that_does_not_exist_is_an_error(shared):
    for verb in ("view", "listtasks", "cancel", "finish", "requeue", "clone", "modify"):
        assert "99999" in refusal(shared.job, verb, 99999)
    assert "99999" in refusal(shared.job, "view", 99999, "/history")
    job = shared.submit("/parametric:1-2", "true")
    for verb in ("view", "cancel"):
        assert "no task" in refusal(shared.task, verb, f"{job}.2")
        assert "no sub-task" in refusal(shared.task, verb, f"{job}.1.3")


def test_requeue_runs_only_what_did_not_finish_and_what_was_added_since(shared):
    job = shared.submit("/numcores:1", "/parametric:1-3", "echo * >> runs; test * != 2 -o -e fixed")
    shared.wait(job, "Failed")
    (shared.work / "fixed").touch()
    shared.add(job, "echo added >> runs")
    assert_silent(shared.job("requeue", job))
    shared.wait(job)
    assert sorted(shared.lines("runs")) == ["1", "2", "2", "3", "added"]


def test_requeue_of_a_running_job_starts_its_tasks_again(shared):
    job = shared.submit(WAITS)
    wait_for_lines(shared, "pids")
    shared.job("requeue", job)
    assert [is_alive(int(pid)) for pid in wait_for_lines(shared, "pids", 2)] == [False, True]
    (shared.work / "go").touch()
    assert shared.wait(job).requeue_count == 1


def test_a_held_job_runs_when_its_hold_is_removed(shared):
    job = shared.submit("/holduntil:60", "true")
    assert job_view(shared, job)["State"] == "Queued"
    assert job_view(shared, job, "/detailed")["HoldUntil"]
    assert_silent(shared.job("modify", job, "/holduntil:"))
    shared.wait(job)


def test_a_running_job_takes_some_changes_and_refuses_others(shared):
    job, _ = one_running_and_one_queued(shared)
    assert_silent(shared.job("modify", job, "/jobname:new", "/priority:2501", "/progress:35", "/progressmsg:a third"))
    view = job_view(shared, job)
    shown = [view[key] for key in ("Name", "Priority", "Progress", "Progress Message")]
    assert shown == ["new", "AboveNormal-499", "35%", "a third"]
    assert f"IsExclusive cannot change while job {job} is Running" in refusal(shared.job, "modify", job, "/exclusive")


def test_excluded_nodes_can_be_added_removed_and_cleared(shared):
    job = shared.new()

    def excluded_after(flag):
        shared.job("modify", job, flag)
        return shared.info(job).spec.excluded_nodes

    assert excluded_after("/addexcludednodes:node3") == ("node3",)
    assert excluded_after("/clearexcludednodes") == ()
    assert excluded_after("/addexcludednodes:node1,NODE2,node3") == ("node1", "node2", "node3")
    assert excluded_after("/removeexcludednodes:Node2") == ("node1", "node3")
    shared.add(job, "true")
    shared.job("submit", f"/id:{job}")
    assert list(shared.wait(job).used_nodes) == ["node2"]


@pytest.mark.parametrize(
    ("words", "state"), [(["cancel"], "Canceled"), (["cancel", "/force"], "Canceled"), (["finish"], "Finished")]
)
def test_stopping_a_task_frees_its_core_for_the_next(shared, words, state):
    job, pid = one_running_and_one_queued(shared)
    assert_silent(shared.task(*words, f"{job}.1", "/message:", "close enough"))
    shared.wait(job)
    assert not is_alive(pid)
    assert states(shared, job) == [state, "Finished"]
    assert task_view(shared, f"{job}.1")["Error Message"].endswith(": close enough")


def test_a_subtask_is_named_by_its_position_and_can_be_stopped_alone(shared):
    job = shared.submit("/numcores:1", "/parametric:10-40:10", f"echo * >> runs; test * != 10 || {until_file('go')}")
    wait_for_lines(shared, "runs")
    shared.task("cancel", f"{job}.1.3")
    shared.task("finish", f"{job}.1.1")
    shared.wait(job, None)
    assert states(shared, job) == ["Finished", "Finished", "Canceled", "Finished"]
    assert shared.lines("runs") == ["10", "20", "40"]


def test_a_failed_task_or_subtask_can_be_requeued_while_its_job_runs(shared):
    job = submit_tasks(shared, [WAITS], ["test -e fixed"], ["/parametric:1-2", "test -e fixed"])
    wait_until(lambda: states(shared, job)[1:] == ["Failed"] * 3, "the failures")
    (shared.work / "fixed").touch()
    assert_silent(shared.task("requeue", f"{job}.2"))
    shared.task("requeue", f"{job}.3.2")
    wait_until(lambda: states(shared, job)[1:] == ["Finished", "Failed", "Finished"], "the second runs")
    assert "is Finished" in refusal(shared.task, "requeue", f"{job}.2")
    (shared.work / "go").touch()
    shared.wait(job, "Failed")
    assert "only while its job is Running" in refusal(shared.task, "requeue", f"{job}.3")


def test_a_task_that_is_not_rerunnable_cannot_be_requeued(shared):
    job = submit_tasks(shared, ["/rerunnable:false", WAITS], ["/type:NodePrep", "true"])
    wait_for_lines(shared, "pids")
    assert "not rerunnable" in refusal(shared.task, "requeue", f"{job}.1")
    assert "a NodePrep task" in refusal(shared.task, "requeue", f"{job}.2")


def test_purge_deletes_only_ended_jobs_that_are_old_enough(shared):
    ended, waiting = shared.wait(shared.submit("true")).id, shared.new()
    assert_silent(shared.job("purge"))
    assert shared.info(ended).state == "Finished"
    assert_silent(shared.job("purge", "/days:0"))
    wait_until(lambda: shared.job("view", ended, status=None).returncode == 1, "the purge")
    assert shared.info(waiting).state == "Configuring"

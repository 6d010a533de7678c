"""The five task types, through `job` and `task`."""

from collections import Counter

import pytest

from packhorse import JobSpec, TaskSpec, TaskType
from tests.hpcpack.helpers import job_view, output_of, outputs, refusal, submit_tasks, task_view, wait_for_lines
from tests.support.cluster import is_alive, until_file, wait_until

NODES = ["node1", "node2", "node3"]
FOREVER = "sleep 600"


def log(word):
    return f"echo $PACKHORSE_NODE {word} >> log"


PREP = ["/type:NodePrep", log("prep")]
RELEASE = ["/type:NodeRelease", log("release")]


def logged(cluster):
    """The words that each node logged, in order."""
    words = {}
    for node, word in map(str.split, cluster.lines("log")):
        words.setdefault(node, []).append(word)
    return words


def results_of(cluster, job, task):
    return [result for result in cluster.results(job) if result.task_id == task]


def test_a_task_is_basic_by_default_and_runs_once_however_many_nodes_it_has(shared):
    job = shared.submit("/numnodes:3", "echo ran >> runs")
    shared.wait(job)
    assert shared.lines("runs") == ["ran"]
    view = task_view(shared, f"{job}.1", "/detailed")
    assert (view["Type"], sorted(view["AllocatedNodes"].split(","))) == ("Basic", NODES)


def test_a_basic_task_keeps_its_asterisks_and_carets(shared):
    assert output_of(shared, "echo '* ** ^* ^^'") == "* ** ^* ^^\n"


@pytest.mark.parametrize(
    ("sweep", "indices"),
    [("1-4", [1, 2, 3, 4]), ("3", [1, 2, 3]), ("10-21:5", [10, 15, 20]), ("0-0", [0]), ("-2-2:2", [-2, 0, 2])],
)
def test_a_sweep_runs_once_for_each_index(shared, sweep, indices):
    assert outputs(shared, shared.submit(f"/parametric:{sweep}", "echo *")) == [f"{index}\n" for index in indices]


def test_several_asterisks_pad_the_index_but_never_cut_it(shared):
    job = shared.submit("/parametric:7-1207:600", "echo", "*", "a***b", "**-*")
    assert outputs(shared, job) == ["7 a007b 07-7\n", "607 a607b 607-607\n", "1207 a1207b 1207-1207\n"]


def test_a_caret_escapes_an_asterisk_or_a_caret(shared):
    assert output_of(shared, "/parametric:6-6", "echo $((* ^* 7)) '^^* ^**' a^b") == "42 ^6 *6 a^b\n"


def test_the_index_is_filled_into_all_three_stream_paths(shared):
    for index in (9, 10):
        (shared.work / f"in{index:02}").write_text(f"input {index}\n")
    streams = ("/stdin:in**", "/stdout:out-***", "/stderr:err*")
    shared.wait(shared.submit("/parametric:9-10", *streams, "cat; echo oops * >&2"))
    assert [shared.lines(name) for name in ("out-009", "out-010")] == [["input 9"], ["input 10"]]
    assert [shared.lines(name) for name in ("err9", "err10")] == [["oops 9"], ["oops 10"]]


def test_the_steps_of_a_sweep_run_together_on_as_many_cores_as_are_free(shared):
    job = shared.submit("/parametric:1-8", f"{log('*')}; {until_file('go')}")
    wait_for_lines(shared, "log", 6)
    assert {node: len(words) for node, words in logged(shared).items()} == dict.fromkeys(NODES, 2)
    (shared.work / "go").touch()
    shared.wait(job)
    assert sorted(word for words in logged(shared).values() for word in words) == list("12345678")


def test_the_steps_of_a_sweep_run_one_by_one_on_one_core(shared):
    shared.wait(shared.submit("/numcores:1", "/parametric:1-3", "echo begin * >> runs; echo end * >> runs"))
    assert shared.lines("runs") == [f"{word} {index}" for index in (1, 2, 3) for word in ("begin", "end")]


def test_a_failed_step_fails_the_job_but_not_the_other_steps(shared):
    job = shared.submit("/parametric:1-3", "test * != 2")
    shared.wait(job, "Failed")
    assert [result.state for result in shared.results(job)] == ["Finished", "Failed", "Finished"]


def test_a_task_has_at_most_a_million_subtasks(shared):
    job = shared.new()
    shared.add(job, "/parametric:1-2000000:2", "echo *")
    assert job_view(shared, job)["Task Count"] == "1000000"
    assert task_view(shared, f"{job}.1.1000000")["Command Line"] == "echo 1999999"
    assert "at most 1,000,000" in refusal(shared.job, "add", job, "/parametric:0-1000000", "echo *")


def test_every_node_is_prepared_before_its_work_and_released_after_it(shared):
    sweep = ["/parametric:1-3", f"{log('work')}; {until_file('go')}"]
    job = submit_tasks(shared, RELEASE, sweep, ["/type:NodePrep", f"sleep 0.2; {log('prep')}"], job=["/numnodes:3"])
    wait_for_lines(shared, "log", 6)
    (shared.work / "go").touch()
    shared.wait(job)
    assert logged(shared) == {node: ["prep", "work", "release"] for node in NODES}


def test_an_asterisk_is_the_subtask_id_in_preparation_and_release(shared):
    node_tasks = ([f"/type:{kind}", "echo ** $CCP_TASKINSTANCEID"] for kind in ("NodePrep", "NodeRelease"))
    job = submit_tasks(shared, *node_tasks, ["/numnodes:3", "true"])
    assert outputs(shared, job) == ["01 1\n", "02 2\n", "03 3\n"] * 2 + [""]


def test_a_node_that_a_job_grows_onto_is_prepared_and_one_it_shrinks_from_is_released(shared):
    job = submit_tasks(
        shared, PREP, RELEASE, ["/numnodes:1", f"{log('first')}; {until_file('go')}"], job=["/numnodes:1-2"]
    )
    wait_for_lines(shared, "log", 2)
    (first,) = logged(shared)
    shared.add(job, "/numnodes:1", log("second"))
    wait_for_lines(shared, "log", 5)
    (second,) = logged(shared).keys() - {first}
    assert logged(shared) == {first: ["prep", "first"], second: ["prep", "second", "release"]}
    assert shared.info(job).state == "Running"
    (shared.work / "go").touch()
    shared.wait(job)
    assert logged(shared)[first] == ["prep", "first", "release"]


def test_a_node_whose_preparation_fails_is_left_out_of_the_job(shared):
    prep = ["/type:NodePrep", f"{log('prep')}; test $PACKHORSE_NODE != node2"]
    job = submit_tasks(shared, prep, ["/parametric:1-6", f"{log('work')}; {until_file('go')}"])
    wait_until(lambda: any(result.state == "Failed" for result in shared.results(job)), "preparation to fail")
    (shared.work / "go").touch()
    shared.wait(job)
    assert logged(shared)["node2"] == ["prep"]
    assert [result.state for result in results_of(shared, job, 2)] == ["Finished"] * 6


def test_a_job_fails_with_the_reason_when_no_node_can_be_prepared(shared):
    job = submit_tasks(shared, ["/type:NodePrep", f"{log('prep')}; echo no scratch disk; exit 3"], [log("work")])
    message = shared.wait(job, "Failed").error_message
    assert "Node Preparation failed" in message
    assert "no scratch disk" in message
    assert logged(shared) == {node: ["prep"] for node in NODES}


@pytest.mark.parametrize(
    ("stop", "state", "released"),
    [(["cancel"], "Canceled", 2), (["finish"], "Finished", 2), (["cancel", "/force"], "Canceled", 0)],
)
def test_nodes_are_released_when_a_job_is_stopped_unless_by_force(shared, stop, state, released):
    job = submit_tasks(shared, RELEASE, ["/numnodes:2", f"echo > started; {FOREVER}"])
    wait_for_lines(shared, "started")
    shared.job(*stop, job)
    shared.wait(job, state)
    assert list(logged(shared).values()) == [["release"]] * released


def test_nodes_are_released_when_a_job_fails(shared):
    shared.wait(submit_tasks(shared, RELEASE, ["false"]), "Failed")
    assert list(logged(shared).values()) == [["release"]]


def test_the_administrator_alone_limits_how_long_a_release_runs(cluster):
    cluster.up()
    listed = [line for line in cluster.cluscfg("listparams").stdout.splitlines() if "NodeReleaseTaskTimeout" in line]
    assert [line.split() for line in listed] == [["NodeReleaseTaskTimeout", ":", "15"]]

    cluster.cluscfg("setparams", "NodeReleaseTaskTimeout=1")
    job = submit_tasks(cluster, ["/type:NodeRelease", f"trap '' TERM; {FOREVER}"], ["true"])
    cluster.wait(job)
    (release,) = results_of(cluster, job, 1)
    assert release.state == "Failed"
    assert "time" in release.error_message

    job = cluster.new()
    cluster.add(job, "true")
    cluster.add(job, "/type:NodeRelease", "/runtime:5", "true")
    assert "NodeReleaseTaskTimeout" in refusal(cluster.job, "submit", f"/id:{job}")


def test_the_time_for_release_is_kept_out_of_the_jobs_run_time(cluster):
    cluster.up(NodeReleaseTaskTimeout=3599)
    job = submit_tasks(cluster, RELEASE, [FOREVER], job=["/runtime:60"])
    assert "run time" in cluster.wait(job, "Canceled").error_message.replace("-", " ")
    assert logged(cluster) == {"node1": ["release"]}


def test_a_service_runs_on_every_resource_until_its_job_is_canceled(shared):
    job = shared.submit("/type:Service", "/numcores:6", f"echo $$ >> pids; {log('**')}; {FOREVER}")
    wait_for_lines(shared, "log", 6)
    assert Counter(line.split()[0] for line in shared.lines("log")) == dict.fromkeys(NODES, 2)
    shared.job("cancel", job)
    shared.wait(job, "Canceled")
    assert sorted(line.split()[1] for line in shared.lines("log")) == ["01", "02", "03", "04", "05", "06"]
    assert not any(is_alive(int(pid)) for pid in shared.lines("pids"))


def test_a_service_of_a_job_that_counts_in_nodes_runs_once_on_each(shared):
    job = submit_tasks(
        shared, PREP, RELEASE, ["/type:Service", f"{log('$CCP_NUMCPUS')}; {FOREVER}"], job=["/numnodes:3"]
    )
    wait_for_lines(shared, "log", 6)
    shared.job("finish", job)
    shared.wait(job)
    assert logged(shared) == {node: ["prep", "2", "release"] for node in NODES}


@pytest.mark.parametrize("code", [0, 1])
def test_a_service_that_exits_is_started_again(shared, code):
    job = shared.submit("/type:Service", "/numcores:1", f"echo * >> runs; [ * -lt 3 ] && exit {code}; {FOREVER}")
    assert wait_for_lines(shared, "runs", 3) == ["1", "2", "3"]
    assert shared.info(job).state == "Running"


def test_a_service_starts_on_resources_that_its_job_gains(shared):
    other = shared.submit("/numnodes:2", f"echo > started; {until_file('go')}")
    wait_for_lines(shared, "started")
    shared.submit("/type:Service", "/numnodes:1-3", f"{log('serve')}; {FOREVER}")
    assert len(wait_for_lines(shared, "log")) == 1
    (shared.work / "go").touch()
    shared.wait(other)
    wait_for_lines(shared, "log", 3)
    assert logged(shared) == {node: ["serve"] for node in NODES}


def test_a_service_ends_when_its_jobs_run_time_is_up(shared):
    with shared.api() as cluster:
        job = cluster.submit(TaskSpec(FOREVER, type=TaskType.SERVICE), job=JobSpec(runtime=0.5))
        assert job.wait(120).state == "Canceled"
        assert all(result.state.ended for result in job.results())


@pytest.mark.parametrize("ordinary", [["true"], ["/parametric:1-2", "true"]])
def test_a_service_cannot_share_a_job_with_basic_or_sweep_tasks(shared, ordinary):
    service = ["/type:Service", "true"]
    for first, second in ((service, ordinary), (ordinary, service)):
        job = shared.new()
        shared.add(job, *first)
        assert "Service task cannot have" in refusal(shared.job, "add", job, *second)


@pytest.mark.parametrize("kind", ["NodePrep", "NodeRelease", "Service"])
def test_tasks_that_follow_resources_refuse_the_properties_of_ordinary_tasks(shared, kind):
    job = shared.new()
    forbidden = ("numcores:1", "numsockets:1", "numnodes:1", "requirednodes:node1", "exclusive", "rerunnable")
    for flag in (*forbidden, "depend:other", "parametric:1-2"):
        assert f"cannot be set on a {kind} task" in refusal(shared.job, "add", job, f"/type:{kind}", f"/{flag}", "true")
    assert shared.add(job, f"/type:{kind}", "true").stdout == f"Task {job}.1 added.\n"
    assert f"only one {kind}" in refusal(shared.job, "add", job, f"/type:{kind}", "true")

"""What `job view`, `list`, `listtasks` and `task view` print."""

import re

import pytest

from packhorse.node.posix.process.account import current_account
from tests.hpcpack.helpers import job_view, refusal, submit_tasks, task_view, wait_for_lines
from tests.support.cluster import fields, until_file, wait_until

USER = current_account().name
MOMENT = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
DURATION = r"\d\d:\d\d:\d\d:\d\d"


def assert_layout(text, patterns):
    expected = "".join(f"{re.escape(key.ljust(33))}: {pattern}\n" for key, pattern in patterns.items())
    assert re.fullmatch(expected, text), text


def blocks(done):
    return [fields(block) for block in done.stdout.split("\n\n") if block]


def test_job_view_has_fixed_keys_order_and_padding(shared):
    job = shared.submit("/jobname:wing", "/projectname:glider", "/numcores:1-2", "/requestednodes:node2", "exit 3")
    shared.wait(job, "Failed")
    counts = {"Configuring": 0, "Queued": 0, "Running": 0, "Finished": 0, "Failed": 1, "Canceled": 0}
    patterns = {
        "Id": job,
        "State": "Failed",
        "Name": "wing",
        "Project Name": "glider",
        "Owner": re.escape(USER),
        "Template": "Default",
        "Priority": "Normal",
        "Resource Request": "1-2 cores",
        "Type": "Batch",
        "Node Groups": "",
        "Requested Nodes": "node2",
        "Allocated Nodes": "node2",
        "Current Allocation": "0 cores",
        **dict.fromkeys(("Submit Time", "Start Time", "End Time"), MOMENT),
        **dict.fromkeys(("Elapsed Time", "Wait Time"), DURATION),
        "Run As": re.escape(USER),
        "Pending Reason": "",
        "Error Message": f"Task {job}.1 failed.",
        "Progress": "100%",
        "Progress Message": "",
        "Task Count": 1,
        **{f"    {state} tasks": count for state, count in counts.items()},
    }
    assert_layout(shared.job("view", "/scheduler:localhost", job).stdout, patterns)


def test_task_view_and_listtasks_have_fixed_keys_order_and_padding(shared):
    job = shared.submit("/name:fit", "/requestednodes:node1", "echo hello; exit 3")
    shared.wait(job, "Failed")
    patterns = {
        "Task Id": f"{job}.1",
        "State": "Failed",
        "Task Name": "fit",
        "Command Line": "echo hello; exit 3",
        "Resource Request": "1-1 cores",
        "Allocated Nodes": "node1",
        "Exit Code": 3,
        "Error Message": "Exit code 3 on node1.",
        "Output": "hello",
        "Start Time": MOMENT,
        "End Time": MOMENT,
        "Elapsed Time": DURATION,
        "Total Kernel Time": DURATION + r":\d{3}",
        "Total User Time": DURATION + r":\d{3}",
        "Working Set": r"(\d+ KB)?",
    }
    assert_layout(shared.task("view", f"{job}.1").stdout, patterns)
    assert_layout(shared.job("listtasks", job).stdout, patterns)


def test_what_has_not_run_shows_empty_values(shared):
    job = shared.new()
    assert shared.job("listtasks", job).stdout == ""
    shared.add(job, "true")
    view = job_view(shared, job)
    assert (view["State"], view["Resource Request"], view["Submit Time"]) == ("Configuring", "Auto-Auto cores", "")
    assert f"\n{'Exit Code':<33}: \n" in shared.job("listtasks", job).stdout
    assert task_view(shared, f"{job}.1")["State"] == "Configuring"
    assert shared.task("view", f"{job}.1", "/peekoutput").stdout == ""


@pytest.mark.parametrize(("number", "text"), [(0, "Lowest"), (2100, "Normal+100"), (2500, "Normal+500")])
def test_a_priority_is_shown_as_the_nearest_name(shared, number, text):
    assert job_view(shared, shared.new(f"/priority:{number}"))["Priority"] == text


def test_output_of_several_lines_cannot_be_mistaken_for_keys(shared):
    job = shared.submit(r"printf 'a\n\nState : Running\rExit Code : 9\n\377\0'")
    shared.wait(job)
    text = shared.job("listtasks", job).stdout
    assert re.findall(r"^(State|Exit Code) *: (.*)", text, re.MULTILINE) == [("State", "Finished"), ("Exit Code", "0")]
    assert "\n\n" not in text


def test_long_output_is_shown_as_its_two_ends(shared):
    job = shared.submit("seq 100000 199999")
    shared.wait(job)
    text = shared.task("view", f"{job}.1").stdout
    assert ("100000\n" in text, "150000\n" in text, "199999\n" in text) == (True, False, True)


def test_history_tells_the_jobs_life_unless_details_are_asked_for(shared):
    job = shared.submit("/requestednodes:node1", "/numcores:2", f"echo > started; {until_file('never')}")
    wait_for_lines(shared, "started")
    shared.job("modify", job, "/jobname:renamed")
    shared.job("cancel", job, "/force")
    shared.wait(job, "Canceled")
    lines = shared.job("view", job, "/history").stdout.splitlines()
    assert [re.fullmatch(f"{MOMENT} (.*)", line)[1] for line in lines] == [
        f"Created by {USER}",
        "Submitted",
        "Started",
        "Started on node1 with 2 cores",
        f"Modified by {USER}: Name",
        f"Cancel requested with force by {USER}",
        "Ended on node1",
        "Job Canceled",
    ]
    assert job_view(shared, job, "/history", "/detailed")["MinCores"] == "2"
    assert "Resource Request" in job_view(shared, job, "/history:false", "/detailed:false")


def test_job_list_shows_waiting_and_running_jobs_as_a_table(shared):
    shared.wait(shared.submit("true"))
    assert (
        shared.job("list").stdout
        == "Id Owner Name State Priority Resource Request\n-- ----- ---- ----- -------- ----------------\n"
    )
    running = shared.submit("/jobname:busy", "/numnodes:1", f"echo > started; {until_file('never')}")
    held = shared.submit("/jobname:held", "/holduntil:60", "/priority:Highest", "true")
    wait_for_lines(shared, "started")
    header, _, *rows = shared.job("list").stdout.splitlines()
    assert [row.split() for row in rows] == [
        [str(running), USER, "busy", "Running", "Normal", "1-1", "nodes"],
        [str(held), USER, "held", "Queued", "Highest", "Auto-Auto", "cores"],
    ]
    assert header.index("State") == rows[0].index("Running") == rows[1].index("Queued")


def test_job_list_filters_combine(shared):
    done = shared.wait(shared.submit("/jobname:sieve_a", "/projectname:primes", "true")).id
    held = shared.submit("/jobname:sieve-b", "/holduntil:60", "true")
    draft = shared.new("/jobname:sieve")

    def listed(*flags):
        return [int(block["Id"]) for block in blocks(shared.job("list", "/format:list", "/jobname:sieve*", *flags))]

    assert listed() == listed("/user:*") == listed(rf"/user:OFFICE\{USER}") == [held]
    assert listed("/all") == listed("/state:All", "/jobtemplate:Default", "/pool:default") == [done, held, draft]
    assert listed("/status:finished,configuring") == [done, draft]
    assert listed("/all", "/jobname:SIEVE") == [draft]
    assert listed("/all", "/jobname:sieve_*") == listed("/all", "/project:primes") == [done]
    assert listed("/all", "/submittime:1") == [done, held]
    assert listed("/all", "/user:somebody-else") == listed("/all", "/pool:Other") == []


def test_listtasks_can_expand_sweeps_filter_by_state_and_print_a_table(shared):
    job = submit_tasks(shared, ["true"], ["/name:step*", "/parametric:0-2:2", "exit *"])
    shared.wait(job, "Failed")

    def listed(*flags):
        return [(block["Task Id"], block["State"]) for block in blocks(shared.job("listtasks", job, *flags))]

    assert listed() == listed("/state:all") == [(f"{job}.1", "Finished"), (f"{job}.2", "Failed")]
    assert listed("/expand", "/status:Finished") == [(f"{job}.1", "Finished"), (f"{job}.2.1", "Finished")]
    header, rule, row = shared.job("listtasks", job, "/expand", "/state:Failed", "/format:Table").stdout.splitlines()
    assert " ".join(header.split()) == "Task Id State Task Name Exit Code Command Line"
    assert set(rule) == {"-", " "}
    assert row.split() == [f"{job}.2.2", "Failed", "step2", "2", "exit", "2"]
    sweep = task_view(shared, f"{job}.2")
    assert (sweep["Sub-task Count"], sweep["Finished"], sweep["Failed"]) == ("2", "1", "1")
    assert task_view(shared, f"{job}.2.2", "/detailed")["InstanceValue"] == "2"


def test_peekoutput_shows_the_last_4_kib_of_a_running_task(shared):
    job = shared.submit(f"seq 10000; echo oops >&2; {until_file('go')}")
    expected = ("".join(f"{number}\n" for number in range(1, 10001)) + "oops\n")[-4096:]
    wait_until(lambda: shared.task("view", f"{job}.1", "/peekoutput").stdout == expected, "the output")
    view = task_view(shared, f"{job}.1")
    assert (view["State"], view["Exit Code"], view["End Time"]) == ("Running", "", "")
    assert view["Allocated Nodes"].startswith("node")
    (shared.work / "go").touch()
    shared.wait(job)
    assert shared.task("view", f"{job}.1", "/peekoutput").stdout.endswith(expected[-2048:])


def test_peekoutput_reads_a_subtask_and_the_files_it_writes(shared):
    job = shared.submit(
        "/parametric:1-2", "/stdout:out*", "/stderr:err*", f"echo out*; echo err* >&2; {until_file('go')}"
    )
    wait_for_lines(shared, "err2")
    wait_until(lambda: shared.task("view", f"{job}.1.2", "/peekoutput").stdout == "out2\nerr2\n")
    assert f"as in {job}.1.1" in refusal(shared.task, "view", f"{job}.1", "/peekoutput")

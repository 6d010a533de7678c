"""`clusrun`."""

import re
import signal
from functools import partial

from tests.hpcpack.helpers import job_view, refusal, rows, task_view, wait_for_lines
from tests.support.cluster import fields, is_alive, until_file, wait_until

RULE = "-" * 26


def report(text):
    """Each node's exit code and output, and the summary."""
    body, summary = text.split(f"{RULE} Summary {RULE}\n")
    before, *parts = re.split(rf"(?m)^{RULE} (\S+) returns (-?\d+) {RULE}\n", body)
    assert before == ""
    return {parts[at]: (int(parts[at + 1]), parts[at + 2]) for at in range(0, len(parts), 3)}, summary


def reached(clusrun, *flags):
    nodes, _ = report(clusrun(*flags, "echo $PACKHORSE_NODE").stdout)
    assert all(outcome == (0, f"{name}\n") for name, outcome in nodes.items())
    return sorted(nodes)


def test_it_prints_a_banner_and_the_output_for_each_node_and_then_a_summary(shared, clusrun):
    done = clusrun("/nodes:node2", "printf", "%s|", "/quiet", "two words")
    assert (done.stdout.splitlines(), done.stderr) == (
        [
            f"{RULE} node2 returns 0 {RULE}",
            "/quiet|two words|",
            f"{RULE} Summary {RULE}",
            "1 Nodes succeeded",
            "0 Nodes failed",
        ],
        "",
    )
    job = rows(shared.job("list", "/all"))[-1][0]
    view, task = job_view(shared, job), task_view(shared, f"{job}.1", "/detailed")
    assert (view["Name"], view["Type"]) == ("Remote command", "Admin")
    assert (task["RequiredNodes"], task["IsRerunnable"]) == ("node2", "False")


def test_one_node_that_fails_fails_the_command_and_stops_no_other(clusrun):
    done = clusrun("[ $PACKHORSE_NODE != node2 ] || { echo broken >&2; exit 7; }", status=1)
    nodes = {"node1": (0, ""), "node2": (7, "broken\n"), "node3": (0, "")}
    assert report(done.stdout) == (nodes, "2 Nodes succeeded\n1 Nodes failed\n")
    code, text = report(clusrun("/nodes:node1", "/workdir:/no/such", "true", status=1).stdout)[0]["node1"]
    assert (code, "/no/such: No such file or directory" in text) == (-1, True)


def test_nodes_are_chosen_by_name_wildcard_and_group(clusrun, node):
    node("modify", "node2,node3", "/addgroups:GPGPU Nodes")
    assert reached(clusrun, "/nodes:NODE1,node3,") == ["node1", "node3"]
    assert reached(clusrun, "/nodes:no*", "/exclude:*1,cloud*") == ["node2", "node3"]
    assert reached(clusrun, "/nodegroup:gpgpu nodes ", "/exclude:node3") == ["node2"]


def test_it_runs_on_busy_and_offline_nodes_and_chooses_by_state_job_and_task(shared, clusrun, node):
    job = shared.new("/numnodes:2")
    for name in ("node1", "node3"):
        shared.add(job, f"/requirednodes:{name}", f"echo >> started; {until_file('never')}")
    shared.job("submit", f"/id:{job}")
    wait_for_lines(shared, "started", 2)
    node("offline", "node2")
    try:
        assert reached(clusrun, "/all") == ["node1", "node2", "node3"]
        assert reached(clusrun, "/nodestate:Offline") == ["node2"]
    finally:
        node("online", "node2")
    assert reached(clusrun, f"/job:{job}") == ["node1", "node3"]
    assert reached(clusrun, f"/task:{job}.2") == reached(clusrun, f"/job:{job}", "/task:2") == ["node3"]


def test_a_choice_that_is_empty_or_mistyped_runs_nothing(shared, clusrun):
    for flags, error in [
        (["/nodes:"], "No node is selected"),
        (["/all:false"], "No node is selected"),
        (["/nodegroup:"], "There is no node group ''."),
        (["/nodes:node1,cloud*"], "No node matches cloud*."),
        (["/exclude:nod1"], "Did you mean node1?"),
        (["/all", "/nodes:node1"], "Use only one of /all and /nodes."),
    ]:
        assert error in refusal(clusrun, *flags, "touch", shared.work / "ran")
    assert not (shared.work / "ran").exists()
    assert "Missing the command" in refusal(clusrun, "/all")
    assert clusrun("/?").stdout.startswith("Usage: clusrun [options] COMMAND")


def test_the_command_gets_its_folder_variables_and_input(shared, clusrun):
    (shared.work / "in.txt").write_text("fed\n")
    done = clusrun("/nodes:node1", "/workdir:.", "/env:A=1", "/env:TWO=2", "/stdin:in.txt", "pwd; echo $A %TWO%; cat")
    assert report(done.stdout)[0] == {"node1": (0, f"{shared.work.resolve()}\n1 2\nfed\n")}


def test_long_output_is_shown_and_saved_whole_and_never_through_a_link(shared, clusrun):
    numbers, folder = "".join(f"{number}\n" for number in range(1, 100_001)), shared.work / "out"
    folder.mkdir()
    (folder / "node1.txt").symlink_to(shared.work / "elsewhere")
    done = clusrun("/exclude:node3", "/outputdir:out", "seq", 100_000)
    assert report(done.stdout)[0] == {"node1": (0, numbers), "node2": (0, numbers)}
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"node1.txt": numbers, "node2.txt": numbers}
    assert not (shared.work / "elsewhere").exists()


def test_interleaved_shows_whole_lines_while_the_command_runs(shared):
    line = f"printf 'early\\nhalf'; {until_file('go')}; printf ' and half\\nlast'"
    with shared.started("packhorse", "clusrun", "/interleaved", "/exclude:node3", "/workdir:.", line) as process:
        assert {process.stdout.readline(), process.stdout.readline()} == {b"node1 -> early\n", b"node2 -> early\n"}
        (shared.work / "go").touch()
        rest = process.stdout.read().decode().splitlines()
        assert process.wait(30) == 0
    for name in ("node1", "node2"):
        expected = [f"{name} -> half and half", f"{name} -> last", f"{RULE} {name} returns 0 {RULE}"]
        assert [line for line in rest if name in line] == expected
    assert rest[-2:] == ["2 Nodes succeeded", "0 Nodes failed"]


def test_ctrl_c_cancels_the_command_on_every_node(shared):
    with shared.started("packhorse", "clusrun", "/workdir:.", f"echo $$ >> pids; {until_file('never')}") as process:
        pids = wait_for_lines(shared, "pids", 3)
        process.send_signal(signal.SIGINT)
        output, errors = (stream.decode() for stream in process.communicate(timeout=30))
    nodes, summary = report(output)
    assert (process.returncode, summary) == (1, "0 Nodes succeeded\n3 Nodes failed\n")
    assert all(code != 0 and "Ctrl-C" in text for code, text in nodes.values())
    assert job_view(shared, re.search(r"Canceling job (\d+)", errors)[1])["State"] == "Canceled"
    assert not any(is_alive(int(pid)) for pid in pids)


def test_a_node_that_is_not_connected_counts_as_failed(cluster):
    cluster.up(nodes=2).kill("node2")
    view = partial(cluster.packhorse, "node", "view", "node2", "/detailed", "/scheduler:localhost")
    wait_until(lambda: fields(view().stdout)["Connected"] == "False", "the link to drop")
    done = cluster.packhorse("clusrun", "/scheduler:localhost", "echo up", status=1)
    nodes = {"node1": (0, "up\n"), "node2": (-1, "node2 is not connected.\n")}
    assert report(done.stdout) == (nodes, "1 Nodes succeeded\n1 Nodes failed\n")

"""`cluscfg`. These tests change the settings of this module's cluster, each its own."""

import pytest

from packhorse.system.host_names import host_name
from tests.hpcpack.helpers import assert_silent, refusal, wait_for_lines
from tests.support.cluster import fields, until_file, wait_until


def parameters(cluster):
    return fields(cluster.cluscfg("listparams").stdout)


def variables(cluster):
    return dict(line.split("=", 1) for line in cluster.cluscfg("listenvs").stdout.splitlines())


def test_view_counts_nodes_cores_jobs_and_tasks(shared):
    shared.wait(shared.submit("true"))
    shared.submit("/holduntil:60", "/parametric:1-5", "true")
    shared.submit("/numcores:2", f"echo > started; {until_file('never')}")
    wait_for_lines(shared, "started")
    text = shared.cluscfg("view", "/scheduler:localhost").stdout
    assert all(line.count(": ") == 1 and line.index(": ") == 33 for line in text.splitlines())
    expected = {
        "Cluster name": host_name(),
        "Total number of nodes": "3",
        "Unreachable nodes": "0",
        "Total number of cores": "6",
        "Idle cores": "4",
        "Busy cores": "2",
        "Total number of jobs": "3",
        "Queued jobs": "1",
        "Running jobs": "1",
        "Finished jobs": "1",
        "Queued tasks": "5",
        "Running tasks": "1",
    }
    assert {key: fields(text)[key] for key in expected} == expected


def test_view_counts_a_dead_node_as_unreachable(cluster):
    cluster.up(nodes=2, HeartbeatInterval=0.2)
    cluster.kill("node2")
    keys = ("Total number of nodes", "Unreachable nodes", "Offline cores")

    def counts():
        view = fields(cluster.cluscfg("view", "/scheduler:localhost").stdout)
        return [view[key] for key in keys]

    wait_until(lambda: counts() == ["2", "1", "2"], "the node to be missed")


def test_listparams_gives_one_parameter_a_line_with_its_default(shared):
    defaults = {
        "AffinityType": "NonExclusiveJobs",
        "AutomaticGrowthEnabled": "True",
        "AutomaticShrinkEnabled": "True",
        "HeartbeatInterval": "30",
        "InactivityCount": "3",
        "InactivityCountAzure": "10",
        "NodeReleaseTaskTimeout": "15",
        "TaskRetryCount": "3",
    }
    listed = parameters(shared)
    assert {name: listed[name] for name in defaults} == defaults


def test_setparams_takes_several_pairs_and_ignores_the_case_of_names(shared):
    assert_silent(shared.cluscfg("SetParams", "jobretrycount=7", "TTLCOMPLETEDJOBS=1.5"))
    listed = parameters(shared)
    assert (listed["JobRetryCount"], listed["TtlCompletedJobs"]) == ("7", "1.5")


def test_a_parameter_without_effect_is_kept_with_a_note(shared):
    done = shared.cluscfg("setparams", "hpcsoftcardtemplate=Smart card")
    assert done.stdout == ""
    assert done.stderr.startswith("Note: HpcSoftCardTemplate is stored, but has no effect")
    assert parameters(shared)["HpcSoftCardTemplate"] == "Smart card"


@pytest.mark.parametrize(
    ("pair", "error"),
    [
        ("HeartbeatIntervall=5", "Did you mean HeartbeatInterval?"),
        ("HeartbeatInterval=0", "HeartbeatInterval"),
        ("TaskRetryCount=-1", "TaskRetryCount"),
        ("TaskRetryCount=", "Expected a whole number"),
        ("AffinityType=Some", "Expected AllJobs|NonExclusiveJobs|NoJobs"),
        ("ConsoleCommand=", "ConsoleCommand cannot be ''. Expected a command line."),
        ("PathMap=nas=/mnt", "PathMap"),
        ("TaskRetryCount", "is not NAME=VALUE"),
    ],
)
def test_one_bad_pair_leaves_every_parameter_unchanged(shared, pair, error):
    assert error in refusal(shared.cluscfg, "setparams", "ExcludedNodesLimit=99", pair)
    assert parameters(shared)["ExcludedNodesLimit"] == "10"


def test_setenvs_sets_replaces_and_unsets_variables(shared):
    built_in = variables(shared)
    assert built_in["CCP_CLUSTER_NAME"] == host_name()
    assert_silent(shared.cluscfg("setenvs", r"Tools=e:\tools", "WORDS=x y;Z=1", "GONE=1"))
    assert variables(shared) == built_in | {"Tools": r"e:\tools", "WORDS": "x y;Z=1", "GONE": "1"}
    shared.cluscfg("setenvs", "Tools=/opt/tools", "GONE=", "words=", "NEVER_SET=")
    assert variables(shared) == built_in | {"Tools": "/opt/tools", "WORDS": "x y;Z=1"}
    assert "is not NAME=VALUE" in refusal(shared.cluscfg, "setenvs", "WORDS")


@pytest.mark.parametrize("tool", ["cluscfg", "hpccred"])
@pytest.mark.parametrize("words", [["setcreds", "/user:ann", "/password:*"], ["delcreds", "/user:ann"]])
def test_credential_commands_succeed_and_say_that_a_local_head_needs_none(shared, tool, words):
    done = shared.packhorse(tool, *words)
    assert done.stdout == ""
    assert done.stderr == "Note: A head on this machine knows who you are, so no credential is needed.\n"

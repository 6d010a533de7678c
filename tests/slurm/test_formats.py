"""The columns of sinfo, which are as wide as Slurm's."""

from datetime import UTC, datetime, timedelta

import pytest

from packhorse.model.api import NodeInfo, Reservation
from packhorse.model.spec.states import NodeState
from packhorse.slurm import units
from packhorse.slurm.commands import sinfo
from packhorse.slurm.options import Failure


def node(name, state=NodeState.ONLINE, busy=0, reason="", groups=()):
    sizes = {"cores": 4, "busy_cores": busy, "sockets": 1, "memory_mb": 4096, "free_memory_mb": 4096}
    groups = ["ComputeNodes", "LinuxNodes", *groups]
    return NodeInfo(name=name, state=state, connected=True, pid=1, groups=groups, remote=False, reason=reason, **sizes)


NODES = [
    node("n1", busy=1, groups=["big"]),
    node("n2", NodeState.DRAINING, 4, "NHC: full\ndisk"),
    node("n3", NodeState.UNREACHABLE),
    node("n4"),
    node("n9"),
    node("n10"),
]


@pytest.mark.parametrize(
    ("words", "lines"),
    [
        (
            ["-p", "BIG"],
            ["PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST", "big          up   infinite      1    mix n1"],
        ),
        (["-Npbig"], ["NODELIST   NODES PARTITION STATE ", "n1             1       big mix   "]),
        (["-o", "%P"], ["PARTITION", "ComputeNodes*", "big"]),
        (["-o", "%t %E", "-hn", "n1"], ["mix none"]),
        (["-o", "%t %E", "-hn", "n2"], ["drng NHC: full disk"]),
        (["-o", "%t %E", "-hn", "nowhere"], []),
        (["-ho", "%t %N", "-t", "idle,maint"], ["maint n4", "idle n[9-10]"]),
        (["-ho", "[%F %C] 5%%"], ["[2/3/1/6 5/15/4/24] 5%"]),
        (["-hRo", "%N %E", "-S", "-N"], ["n3 Not responding", "n2 NHC: full disk"]),
        (["-hn", "n2", "-O", "StateComplete:|,allocmem:|,UserLong:"], ["allocated+drain|0|packhorse"]),
        (["-hn", "n[1,4]", "-pComputeNodes", "-o", "%N %u %H %i."], ["n1 Unknown Unknown .", "n4 Unknown Unknown r."]),
        (["-hn", "n2", "-O", "statelong:.5|,cpus,memory:"], ["drain|4                   4096"]),
    ],
)
def test_sinfo_groups_the_nodes_that_look_alike(words, lines):
    now = datetime.now(UTC)
    work = Reservation(name="r", nodes=("n4",), start_time=now, end_time=now + timedelta(hours=1), maintenance=True)
    assert sinfo.listing(sinfo.COMMAND.parse(words), NODES, [work]) == lines


@pytest.mark.parametrize(("words", "named"), [(["-o", "%j %P %k"], "%j, %k"), (["-O", "a,Nodes,b:3"], "a, b")])
def test_one_message_names_the_fields_that_are_refused(words, named):
    with pytest.raises(Failure, match=f"The fields {named} are not supported"):
        sinfo.listing(sinfo.COMMAND.parse(words), NODES, [])


def test_a_variable_chooses_the_format_of_times(monkeypatch):
    noon = datetime.now().astimezone().replace(hour=12, minute=0, second=0)
    monkeypatch.setenv("SLURM_TIME_FORMAT", "%s")
    assert units.show_moment(noon) == str(int(noon.timestamp()))
    monkeypatch.setenv("SLURM_TIME_FORMAT", "relative")
    assert units.show_moment(noon) == "12:00:00"
    assert [units.show_moment(noon + timedelta(days=days))[:6] for days in (-1, 1)] == ["Ystday", "Tomorr"]

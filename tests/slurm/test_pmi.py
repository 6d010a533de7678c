"""The rules of PMI and of the fences between a step's nodes, with no process or socket."""

import random

import msgspec
import pytest

from packhorse.client.stdio.fences import Fences
from packhorse.model.protocol import pmi
from packhorse.node.pmi import PmiCore, Reply, Tell, pattern_of, process_mapping

OFFER = pmi.Offer("0" * 32)
INIT_1, INIT_2 = (f"cmd=init pmi_version={version} pmi_subversion=0\n".encode() for version in (1, 2))


class Step:
    """A server for each node, joined as srun joins them. Every byte travels by itself."""

    def __init__(self, places):
        self.places, world = places, pmi.World.of(OFFER, places)
        self.cores = {node: PmiCore(world, number) for number, node in enumerate(dict.fromkeys(places))}
        self.frames = {node: pmi.Frames(msgspec.msgpack.Decoder(pmi.Release)) for node in self.cores}
        self.fences, self.heard, self.taken = Fences(places), dict.fromkeys(range(len(places)), b""), {}

    def say(self, rank, data):
        node = self.places[rank]
        for byte in data:
            self._perform(node, self.cores[node].feed(rank, bytes([byte])))
        return self.hear(rank)

    def say_2(self, rank, text):
        return self.say(rank, f"{len(text):<6}{text}".encode())[6:]

    def hear(self, rank):
        heard, self.heard[rank] = self.heard[rank], b""
        return heard.decode()

    def _perform(self, node, effects):
        for effect in effects:
            if isinstance(effect, Reply):
                self.heard[effect.rank] += effect.data
            elif isinstance(effect, Tell):
                self.fences.hear(effect.rank, pmi.frame(effect.news))
            elif self.fences.hear(self.places.index(node), pmi.frame(effect)):
                for each, core in self.cores.items():
                    data = self.fences.take(self.places.index(each), self.taken.setdefault(each, 0))
                    self.taken[each] += len(data)
                    for release in self.frames[each].feed(data):
                        self._perform(each, core.release(release.data))


def test_a_key_is_known_on_every_node_after_the_barrier_and_not_before():
    step = Step(["a", "b", "a"])
    for rank in range(3):
        assert "rc=0" in step.say(rank, INIT_1)
        assert "rc=0" in step.say(rank, f"cmd=put kvsname=x key=k{rank} value=v={rank} and more\n".encode())
    assert "rc=-1" in step.say(0, b"cmd=get kvsname=x key=k1\n")
    assert [step.say(rank, b"cmd=barrier_in\n") for rank in (0, 2, 1)] == ["", "", "cmd=barrier_out\n"]
    assert step.hear(0) == step.hear(2) == "cmd=barrier_out\n"
    assert step.say(0, b"cmd=get kvsname=x key=k1\n").endswith(" value=v=1 and more\n")
    assert step.say(1, b"cmd=get kvsname=x key=PMI_process_mapping\n").endswith("=(vector,(0,2,1))\n")


def test_version_2_has_fields_threads_and_keys_of_the_node():
    step = Step(["a", "a", "b"])
    for rank in range(3):
        assert "pmi_version=2" in step.say(rank, INIT_2)
        assert f"rank={rank};size=3;" in step.say_2(rank, f"cmd=fullinit;pmirank={rank};threaded=FALSE;")
    assert step.say_2(1, "cmd=info-getnodeattr;key=shm;wait=TRUE;") == ""
    step.say_2(0, "cmd=info-putnodeattr;key=shm;value=here;")
    assert step.hear(1).endswith("found=TRUE;value=here;")
    assert step.say_2(2, "cmd=info-getnodeattr;key=shm;wait=FALSE;").endswith("found=FALSE;")
    assert "=(vector,(0,1,2),(1,1,1));" in step.say_2(2, "cmd=info-getjobattr;key=PMI_process_mapping;")
    step.say_2(0, "cmd=kvs-put;key=k;value=a;;b;")
    assert [step.say_2(rank, "cmd=kvs-fence;") for rank in range(3)][-1] == "cmd=kvs-fence-response;rc=0;"
    assert step.say_2(2, "cmd=kvs-get;thrid=9;key=k;") == "cmd=kvs-get-response;thrid=9;rc=0;found=TRUE;value=a;;b;"


@pytest.mark.parametrize("seed", range(3))
def test_the_mapping_gives_every_rank_its_node(seed):
    choose = random.Random(seed)
    for _ in range(200):
        lap = [node for node in range(choose.randint(1, 4)) for _ in range(choose.randint(1, 3))]
        places = (lap * 3)[: choose.randint(len(lap), 3 * len(lap))] + choose.choices(lap, k=choose.randint(0, 2))
        assert pmi.World.of(OFFER, list(map(str, places))).places() == places
        blocks = msgspec.json.decode(
            process_mapping(pattern_of(places))[8:-1].replace("(", "[").replace(")", "]").join("[]")
        )
        pattern = pmi.World(OFFER, blocks).places()
        assert [pattern[rank % len(pattern)] for rank in range(len(places))] == places


def test_a_wide_cyclic_step_has_a_short_mapping():
    assert process_mapping(pattern_of(list(range(100)) * 200)) == "(vector,(0,100,1))"


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"x" * 70_000, "more than 64 KiB"),
        (b"hello\n", "not PMI"),
        (b"cmd=barrier_in\n", "before `init`"),
        (INIT_1 + b"mcmd=spawn\n", "Use mpiexec"),
        (INIT_1 + b"cmd=barrier_in\n" * 2, "twice"),
        (INIT_2 + b"999999", "more than 64 KiB"),
        (INIT_1 + b"".join(b"cmd=put key=%d value=%s\n" % (key, b"x" * 1000) for key in range(50)), "256 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_rank_that_breaks_the_protocol_or_a_limit_aborts_the_step(data, problem):
    core = PmiCore(pmi.World(OFFER, [(0, 1, 2), (1, 9998, 1)]), 0)
    assert problem in core.feed(0, data)[-1].news.problem


@pytest.mark.parametrize(
    ("story", "culprit"),
    [
        ("in0 in1 out0 end0 out1 end1", None),
        ("end0 end1", None),
        ("in0 in1 out0 in0 out1 in1 out0 out1 end1 end0", None),
        ("in0 in1 end1", 1),
        ("end0 in1", 0),
        ("in1 end0", 0),
        ("in0 in1 out0 out1 end1 in0", 1),
    ],
)
def test_a_rank_that_ends_where_others_need_it_is_a_breach(story, culprit):
    fences = Fences(["a", "b"])
    for word in story.split():
        assert fences.breach is None
        if word.startswith("end"):
            fences.rank_ended(int(word[-1]))
        else:
            fences.hear(int(word[-1]), pmi.frame(pmi.Entered() if word.startswith("in") else pmi.Left()))
    assert (fences.breach and fences.breach.rank) == culprit


def test_a_fence_of_some_ranks_waits_only_for_their_nodes():
    fences = Fences(["a", "b", "c"])
    assert not fences.hear(0, pmi.frame(pmi.Fence(None, b"all")) + pmi.frame(pmi.Fence((0, 2), b"a")))
    assert fences.hear(2, pmi.frame(pmi.Fence((0, 2), b"c")))
    assert fences.take(0, 0) == fences.take(2, 0) == pmi.frame(pmi.Release((0, 2), [b"a", b"c"]))
    assert fences.take(1, 0) is None

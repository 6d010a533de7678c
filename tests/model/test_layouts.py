"""The arithmetic of layouts. Where a case names options, a real Slurm 22.05 gave a step the same nodes."""

import random
from collections import Counter

import pytest

from packhorse.model.protocol.messages import Core
from packhorse.model.spec import layouts
from packhorse.model.spec.values import Binding, BindingLevel, Layout
from packhorse.node import binding


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (Layout(6, nodes=3), "aabbcc"),
        (Layout(6, nodes=3, plane=1), "abcabc"),  # -m cyclic
        (Layout(4, nodes=3, plane=2), "aabc"),  # -m plane=2
        (Layout(5, nodes=3, plane=2), "aabbc"),
        (Layout(5, nodes=3, plane=3), "aaabc"),
        (Layout(7, nodes=2, plane=3), "aaabbba"),
        (Layout(6, plane=1), "ababaa"),
        (Layout(6, plane=2), "aabbaa"),
        (Layout(6, packed=True), "aaaabb"),  # -m block,Pack
        (Layout(6, nodes=3, packed=True), "aaaabc"),
        (Layout(6, nodes=3, packed=True, plane=1), "abcaaa"),
    ],
)
def test_ranks_are_dealt_to_nodes_of_four_cores(layout, expected):
    counts = dict(zip("abc", layouts.spread(layout, [4, 4, 4]), strict=False))
    assert "".join(layouts.places(layout, counts)) == expected


@pytest.mark.parametrize("seed", range(3))
def test_every_task_gets_a_place_with_room_if_there_is_one(seed):
    choose = random.Random(seed)
    for _ in range(500):
        cores = choose.choices(range(1, 9), k=choose.randint(1, 4))
        nodes, width = choose.choice([None, len(cores)]), choose.randint(1, 2)
        tasks = choose.randint(nodes or 1, 12)
        layout = Layout(tasks, width, nodes, plane=choose.choice([None, 1, 2, 5]), packed=choose.random() < 0.3)
        counts = layouts.spread(layout, cores)
        assert bool(counts) == (sum(each // width for each in cores) >= tasks and not (nodes and min(cores) < width))
        if counts:
            assert sum(counts) == tasks
            assert all(bool(nodes) <= count <= each // width for count, each in zip(counts, cores, strict=True))
            assert Counter(layouts.places(layout, dict(enumerate(counts)))) == +Counter(dict(enumerate(counts)))


def test_sockets_take_turns_unless_they_are_filled():
    sockets = {core: core // 5 for core in range(10)}
    assert layouts.core_order(Layout(4, 2), sockets) == [0, 1, 5, 6, 2, 3, 7, 8, 4, 9]
    assert layouts.core_order(Layout(4, 2, fills_sockets=True), sockets) == [0, 1, 2, 3, 5, 6, 7, 8, 4, 9]
    assert layouts.core_order(Layout(2, fills_sockets=True, tasks_per_socket=1), sockets)[:2] == [0, 5]


def test_a_rank_is_bound_to_threads_cores_or_sockets():
    cores = [Core(number, number // 2, (number, number + 4)) for number in range(4)]
    found = [binding.cpus(Binding(level), cores[2:3], cores[1:], 0) for level in (*BindingLevel, None)]
    assert found == [{2}, {2, 6}, {2, 3, 6, 7}, {2, 6}]
    assert binding.cpus(Binding(cpu_lists=((1,), (2, 3))), [], cores, 3) == {2, 3}


@pytest.mark.parametrize(
    ("wanted", "model", "matches"),
    [
        ("a100", "NVIDIA A100-SXM4-80GB", True),
        ("nvidia_rtx_a4000", "NVIDIA RTX A4000", True),
        ("a10", "NVIDIA A100-SXM4-80GB", False),
        ("a40", "NVIDIA RTX A4000", False),
        ("-", "", False),
    ],
)
def test_a_gpu_type_is_whole_words_of_the_model(wanted, model, matches):
    assert layouts.is_gpu_type(wanted, model) == matches

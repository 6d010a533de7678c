"""What the options for tasks, cores and GPUs add up to."""

import pytest

from packhorse.model.spec import layouts
from packhorse.model.spec.values import Binding, BindingLevel, Layout
from packhorse.slurm.layout import placing
from packhorse.slurm.layout.sizes import Request
from packhorse.slurm.options import Failure
from packhorse.slurm.tables.srun import COMMAND


def request(options):
    return Request(COMMAND.parse(options.split()))


@pytest.mark.parametrize(
    ("options", "layout", "gpus_per_node"),
    [
        ("-n3 --gpus-per-task=2 --cpus-per-gpu=3", Layout(3, 6, gpus_per_task=2), 0),
        ("--gpus=4 --gpus-per-task=2", Layout(2, gpus_per_task=2), 0),
        ("-n2 --tres-per-task=cpu=3,gres/gpu:a100=2", Layout(2, 3, gpus_per_task=2), 0),
        ("-N2 --gpus-per-node=4 --gpus-per-task=2", Layout(4, 1, 2, 2, tasks_implied=True, gpus_per_task=2), 4),
        ("--gpus=2 --ntasks-per-gpu=3", Layout(6, gpus_per_task=1, tasks_per_gpu=3), 0),
        ("-n8 --gpus=8", Layout(8, gpus_per_task=1), 0),
        ("-N2 -n3 --gpus=3", Layout(3, 1, 2, gpus_per_task=1), 0),
        ("-N2 -n4 --gpus=4", Layout(4, 1, 2), 2),
        ("--gpus=8 --gpus-per-node=4", Layout(2, 1, 2, tasks_implied=True), 4),
        ("--gres=gpu:2 --cpus-per-gpu=4", Layout(tasks_implied=True, cores_per_node=8), 2),
        ("-n2 --mincpus=3", Layout(2, cores_per_node=3), 0),
        ("-N2 -n10 -O", Layout(2, 1, 2), 0),
        ("-m arbitrary -w b,a,b", Layout(4, 1, 2, 2, tasks_implied=True), 0),
        ("-n4 -m plane=2:block,Pack", Layout(4, plane=2, packed=True, fills_sockets=True), 0),
    ],
)
def test_the_missing_numbers_follow_from_the_others(options, layout, gpus_per_node):
    assert request(options).of_job() == (layout, 0, gpus_per_node)


@pytest.mark.parametrize(
    ("options", "memory"),
    [("--gres=gpu:2", (2000, 0)), ("-n2 -c4 --gpus-per-task=2", (0, 500)), ("-n3 --ntasks-per-gpu=2", (500, 500))],
)
def test_memory_follows_the_gpus(options, memory):
    assert request(options).of_job().memory_for_gpus(1000) == memory


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("-n3 --gpus=2 --gpus-per-task=1", "3 tasks need more"),
        ("--gres=gpu:1 --gpus-per-task=2", "need more than its 1"),
        ("--ntasks-per-gpu=2", "needs a number of tasks"),
        ("-n2 --ntasks-per-gpu=2 --gpus-per-task=1", "mutually exclusive"),
        ("--gres=gpu:a100:1,gpu:v100:1", "several types"),
        ("-m plane", "needs a size"),
        ("-m sideways", "expected block"),
        ("-m arbitrary -n3 -w a,b", "a node for each task"),
        ("--hint=fast", "expected compute_bound"),
    ],
)
def test_numbers_that_do_not_add_up_are_refused(options, complaint):
    with pytest.raises(Failure, match=complaint):
        request(options).of_job()


@pytest.mark.parametrize(
    ("text", "binding"),
    [
        ("v,Cores", Binding(BindingLevel.CORES, verbose=True)),
        ("quiet,none", Binding()),
        ("map_cpu:3*2,0x10,verbose", Binding(cpu_lists=((3,), (3,), (16,)), verbose=True)),
        ("mask_cpu:0x5,c", Binding(cpu_lists=((0, 2), (2, 3)))),
    ],
)
def test_cpu_bindings_are_read(text, binding):
    assert placing.parse_cpu_binding(text) == binding


@pytest.mark.parametrize("text", ["near", "map_cpu:", "mask_cpu:0", "map_cpu:99999999999999999999", "map_cpu:f"])
def test_a_bad_cpu_binding_is_refused(text):
    with pytest.raises(ValueError, match=r"\w"):
        placing.parse_cpu_binding(text)


def test_each_rank_has_its_line_of_a_multi_prog_file():
    text = "# ranks\r\n1,3-4  echo %t:%o '%t %o' 5%\\\n b\r\n\n* other\n"
    commands = placing.parse_commands(text, ["%t"])
    assert layouts.command_of_rank(commands, 4) == ["echo", "4:2", "%t %o", "5%", "b", "%t"]
    assert layouts.command_of_rank(commands, 2) == ["other", "%t"]
    with pytest.raises(ValueError, match="line 2"):
        placing.parse_commands("0 a\n4-1 b", [])

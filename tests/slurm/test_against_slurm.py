"""Generated requests on a real Slurm and on Packhorse. What comes of them may differ only as docs/slurm.md says.

PACKHORSE_TEST_SEEDS sets their number.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from packhorse.model.hostlists import expand
from tests.slurm.generated import CORES, NODES, Scheduler, generate
from tests.support.cluster import RealCluster
from tests.support.real_slurm import real_slurm
from tests.support.site import needs_root

_CONF = """SelectTypeParameters=CR_CPU_Memory
EnforcePartLimits=ALL
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
PartitionName=ComputeNodes Nodes=ALL Default=YES State=UP
"""
_MANUAL = (Path(__file__).parents[2] / "docs/slurm.md").read_text().partition("### Sizes and variables")[2]
_NAMING_NODES = ("SLURMD_NODENAME", "SLURM_NODELIST", "SLURM_JOB_NODELIST", "SLURM_STEP_NODELIST")


@pytest.fixture(scope="module")
def schedulers(tmp_path_factory):
    needs_root()
    top = tmp_path_factory.mktemp("alike")
    with closing(RealCluster(top)) as cluster, real_slurm(cluster, top / "s", _CONF, NODES, CORES) as env:
        cluster.packhorse("up", "--nodes", NODES, "--cores", CORES, "--memory", "4G")
        cluster.packhorse("shims", top / "shims")
        yield (
            Scheduler(cluster, top / "theirs", env | {"PATH": os.environ["PATH"]}, "n"),
            Scheduler(cluster, top / "ours", {"PATH": f"{top / 'shims'}:{os.environ['PATH']}"}, "node"),
        )


@pytest.mark.parametrize("number", range(int(os.environ.get("PACKHORSE_TEST_SEEDS", 48))))
def test_a_request_has_the_outcome_that_it_has_under_slurm(schedulers, number):
    request = generate(number)
    with ThreadPoolExecutor() as threads:
        compare(request, *threads.map(lambda scheduler: scheduler.outcome(request), schedulers))


def test_the_manual_lists_each_size_that_may_differ():
    assert re.findall(r"^\| (.*?) \|", _MANUAL.partition("| Difference")[0], re.MULTILINE) == ["Request", *_SIZES]


def compare(request, theirs, ours):
    story = f"{request}\nSlurm: {theirs.said}\nPackhorse: {ours.said}"
    if _shape(ours) != _shape(theirs) and any(explains(request, theirs, ours) for explains in _SIZES.values()):
        return
    assert (_shape(ours), ours.status) == (_shape(theirs), theirs.status), story
    chosen = _nodes(ours)
    assert not set(chosen).intersection(expand(request.job.get("--exclude", ""))), story
    assert set(chosen) <= set(expand(request.job.get("--nodelist", "")) or chosen), story
    for their, our in zip(_processes(theirs), _processes(ours), strict=True):
        for name in their.keys() | our.keys():
            kind = "Not set" if name not in our else "Another value" if name in their else "Added"
            assert our.get(name) == their.get(name) or _is_listed(kind, name, request), f"{name} of {story}"


def _nodes(outcome):
    return expand(outcome.allocation.get("SLURM_JOB_NODELIST", ""))


def _used_nodes(outcome):
    return [rank["SLURMD_NODENAME"] for rank in outcome.ranks]


def _processes(outcome):
    """Their variables, with the nodes named by their place in the job, since either may take any idle nodes."""
    nodes = _nodes(outcome)
    for found in (outcome.job, *outcome.ranks):
        yield found | {name: [*map(nodes.index, expand(found[name]))] for name in _NAMING_NODES if name in found}


def _shape(outcome):
    """The job's cores on each node, and the node of each rank. Both are empty if it was refused."""
    _, *ranks = _processes(outcome)
    return _cores(outcome), [rank["SLURMD_NODENAME"][0] for rank in ranks]


def _cores(outcome):
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", outcome.allocation.get("SLURM_JOB_CPUS_PER_NODE", ""))
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def _is_listed(kind, name, request):
    """A row that names options applies only to a request that has all of them."""
    for names, options in re.findall(rf"^\| {kind} \| (.*?) \|(.*?)\|", _MANUAL, re.MULTILINE):
        applies = {*request.job, *request.step} >= set(re.findall("`(.*?)`", options))
        if applies and any(fnmatchcase(name, pattern) for pattern in re.findall("`(.*?)`", names)):
            return True
    return False


# The sizes that may differ. Each is asked only if they do, and holds Packhorse to what the manual says instead.


def _is_spread_evenly(request, theirs, ours):
    their, our = _cores(theirs), _cores(ours)
    width = int(request.job.get("--cpus-per-task", 1))
    if their == our or not request.job.keys() & {"--nodes", "--nodelist"}:
        return False
    is_as_large = (len(their), sum(their)) == (len(our), sum(our))
    return is_as_large and max(our) - min(our) <= width and (request.step or len(ours.ranks) == len(theirs.ranks))


def _holds_only_what_its_tasks_need(request, theirs, ours):
    if not request.job.keys() >= {"--ntasks", "--ntasks-per-node"}:
        return False
    tasks, width = int(request.job["--ntasks"]), int(request.job.get("--cpus-per-task", 1))
    is_larger = request.job.keys() & {"--exclusive", "--mincpus", "--overcommit"}
    holds_enough = ours.allocation if is_larger else sum(_cores(ours)) == tasks * width
    return holds_enough and (request.step or len(ours.ranks) == tasks)


def _listed_and_given(request, *outcomes):
    given = _used_nodes if "--nodelist" in request.step else _nodes
    return map(set, (expand((request.job | request.step).get("--nodelist", "")), *map(given, outcomes)))


def _keeps_to_the_listed_nodes(request, theirs, ours):
    listed, their, our = _listed_and_given(request, theirs, ours)
    return listed and their > listed >= our


def _chooses_among_the_listed_nodes(request, theirs, ours):
    listed, their, our = _listed_and_given(request, theirs, ours)
    return not their and set() < our < listed


def _gives_a_step_its_jobs_cores_per_task(request, theirs, ours):
    is_inherited = "--cpus-per-task" in request.job.keys() - request.step.keys()
    return is_inherited and request.step and _cores(theirs) == _cores(ours)


def _gives_part_of_a_job_one_task_a_node(request, theirs, ours):
    if "--cpus-per-task" not in request.step or {"--ntasks", "--ntasks-per-node"} & {*request.job, *request.step}:
        return False
    return not theirs.ranks and 0 < len(ours.ranks) == len(set(_used_nodes(ours))) < len(_nodes(ours))


def _runs_what_slurm_needlessly_refuses(request, theirs, ours):
    reasons = "Too few processes for the requested", "are mutually exclusive", "required nodes explicitly excluded"
    return ours.ranks and any(reason in theirs.said for reason in reasons)


_SIZES = {
    "`-N` or `-w`, with tasks that do not fill those nodes": _is_spread_evenly,
    "`-n` with `--ntasks-per-node`": _holds_only_what_its_tasks_need,
    "`-w` with too few nodes": _keeps_to_the_listed_nodes,
    "`-w` with too many nodes": _chooses_among_the_listed_nodes,
    "A step without `-c`, in a job with it": _gives_a_step_its_jobs_cores_per_task,
    "A step with `-c` and no `-n`, on some of the job's nodes": _gives_part_of_a_job_one_task_a_node,
    "Options that contradict each other harmlessly": _runs_what_slurm_needlessly_refuses,
}

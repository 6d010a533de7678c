"""Where ranks run and what they are bound to, on two real nodes with two cores and two GPUs each."""

import os

import pytest

from tests.slurm.test_srun import srun
from tests.support.cluster import RealCluster

GPUS = "echo $SLURMD_NODENAME:$CUDA_VISIBLE_DEVICES"
CPUS = "sed -n 's/Cpus_allowed_list:\\s*//p' /proc/self/status"


@pytest.fixture(scope="module")
def _module_cluster(tmp_path_factory):
    real = RealCluster(tmp_path_factory.mktemp("layout"))
    real.packhorse("up", "--nodes", 2, "--cores", 2, "--gpus", 2, "--memory", "3G")
    yield real
    real.close()


def by_rank(cluster, options, line):
    done = srun(cluster, "-l", *options.split(), "sh", "-c", line)
    return [line.partition(": ")[2] for line in sorted(done.stdout.splitlines())]


def test_ranks_are_dealt_as_the_job_or_the_step_says(shared):
    line = "echo $SLURMD_NODENAME $SLURM_LOCALID $SLURM_GTIDS"
    assert by_rank(shared, "-m arbitrary -w node2,node1,node2", line) == ["node2 0 0,2", "node1 0 1", "node2 1 0,2"]
    assert len(by_rank(shared, "-N2 -n5 -O", line)) == 5
    shared.packhorse("sbatch", "-W", "-n4", "-m", "cyclic", "-o", "out", f"--wrap=srun -l sh -c '{line}' | sort")
    assert shared.lines("out") == ["0: node1 0 0,2", "1: node2 0 1,3", "2: node1 1 0,2", "3: node2 1 1,3"]


def test_tasks_see_their_own_gpus(shared):
    def devices(options):
        found = by_rank(shared, options, GPUS)
        return len(set(found)), {each.count(",") + 1 for each in found}

    assert devices("-n3 --gpus-per-task=1") == (3, {1})
    assert devices("-n2 --gpus-per-task=2") == (2, {2})
    assert devices("--gpus=2 --ntasks-per-gpu=2") == (2, {1})
    assert devices("-n2 --gpus-per-task=1 --gpu-bind=none") == (1, {2})
    assert "3 tasks" in srun(shared, "-n3", "--gpus-per-task=2", "true", status=1).stderr


def test_cores_and_memory_follow_the_gpus_within_what_the_nodes_declare(shared):
    line = "echo $SLURM_CPUS_ON_NODE $SLURM_MEM_PER_GPU"
    assert by_rank(shared, "--gres=gpu:2 --cpus-per-gpu=1 --mem-per-gpu=1G", line) == ["2 1024"]
    assert "4,096 MB" in srun(shared, "--gres=gpu:2", "--mem-per-gpu=2G", "true", status=1).stderr


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="It needs two CPUs.")
def test_bound_ranks_have_cpus_of_their_own(shared):
    first, second = by_rank(shared, "-N1 -n2 -w node1 --cpu-bind=threads", CPUS)
    assert int(first) != int(second)
    assert by_rank(shared, f"-N1 -n2 -w node1 --cpu-bind=map_cpu:{second},{first}", CPUS) == [second, first]
    assert "cannot be bound to the CPUs 999" in srun(shared, "--cpu-bind=map_cpu:999", "true", status=1).stderr


def test_ranks_run_the_programs_of_a_file(shared):
    (shared.work / "programs").write_text("1-2 echo worker %t %o\n0 echo master\n")
    done = srun(shared, "-n3", "-l", "--multi-prog", "programs", "!")
    assert sorted(done.stdout.splitlines()) == ["0: master !", "1: worker 1 0 !", "2: worker 2 1 !"]
    assert "No program is given for task 3" in srun(shared, "-n4", "--multi-prog", "programs", status=1).stderr


def test_a_step_is_told_its_gpus_and_can_do_without(shared):
    show = "sh -c 'echo [$CUDA_VISIBLE_DEVICES] [$SLURM_STEP_GPUS]'"
    steps = "; ".join(f"srun {option} {show}" for option in ("", "--gres=none", "--gres=gpu:0", "--gpus=0"))
    shared.packhorse("sbatch", "-W", "-o", "out", "-w", "node1", "--gres=gpu:2", "--wrap", steps)
    assert shared.lines("out") == ["[0,1] [0,1]", *["[] []"] * 3]


def test_scontrol_shows_what_a_job_and_its_node_hold(shared):
    def show(*words):
        return shared.packhorse("scontrol", "show", *words).stdout.split()

    assert {"CfgTRES=cpu=2,mem=3G,gres/gpu=2", "AllocTRES="} <= set(show("node", "node1"))
    line = "scontrol show job $SLURM_JOB_ID; scontrol show node node1"
    shown = srun(shared, "-w", "node1", "--gres=gpu:1", "--mem=1G", "sh", "-c", line).stdout.split()
    assert {"TRES=cpu=1,mem=1G,node=1,billing=1,gres/gpu=1", "AllocTRES=cpu=1,mem=1G,gres/gpu=1"} <= set(shown)


def test_sbcast_copies_a_file_with_a_task_on_each_node(shared):
    (source := shared.work / "data").write_bytes(content := os.urandom(700_000))
    source.chmod(0o750)
    os.utime(source, (10**9, 10**9))
    (shared.work / "folder").mkdir()
    for name in ("kept", "replaced"):
        (shared.work / name).write_text("old\n")
    line = "sbcast -p data folder/ && sbcast -f data replaced && ! sbcast data kept && ! sbcast missing kept"
    is_ours = 'grep -q "Written by Packhorse" "$(command -v sbcast)"'
    shared.packhorse("sbatch", "-W", "-n4", "-o", "out", "--wrap", f"{is_ours} && {line}")
    [copy] = (shared.work / "folder").iterdir()
    assert (copy.name, copy.stat().st_mode & 0o777, copy.stat().st_mtime) == ("data", 0o750, 10**9)
    assert copy.read_bytes() == (shared.work / "replaced").read_bytes() == content
    assert shared.lines("kept") == ["old"]
    refusals = [line.split(": ")[2] for line in shared.lines("out") if line.endswith("File exists")]
    assert sorted(refusals) == ["node1", "node2"]
    assert not list(shared.work.glob(".sbcast*"))


def test_srun_makes_the_folder_of_its_output(shared):
    srun(shared, "-n2", "-o", "logs/new/out", "echo", "hello")
    assert shared.lines("logs/new/out") == ["hello", "hello"]


def test_a_step_names_the_options_of_a_job_that_it_cannot_obey(shared):
    line = "srun true; srun --signal=USR1@60 --mem-per-gpu=1 true"
    shared.packhorse("sbatch", "-W", "-o", "out", "--gres=gpu:1", "--mem-per-gpu=1G", "--wrap", line)
    assert shared.lines("out") == ["srun: Packhorse ignores --mem-per-gpu, --signal"]

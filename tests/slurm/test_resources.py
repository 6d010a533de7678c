"""The options for GPUs, licences, mail and X11."""

import pytest

from packhorse.slurm import extras
from tests.slurm.test_options import request
from tests.support.cluster import until_file, wait_until


@pytest.mark.parametrize(
    ("line", "nodes", "gpus"),
    [
        ("--gres=gpu", None, 1),
        ("--gres=gpu:2 -N3", 3, 2),
        ("--gres=none", None, 0),
        ("--gpus-per-node=2 -n8", None, 2),
        ("-G4 -N2", 2, 2),
        ("-G2 -n8", 1, 2),
        ("-G4 -n4 --ntasks-per-node=2", 2, 2),
        ("--gres=gpu:3 -G1", 1, 1),
    ],
)
def test_gpus_are_counted_for_each_node(line, nodes, gpus):
    job = request(*line.split())
    assert (job.spec.layout.nodes, job.tasks[0].gpus) == (nodes, gpus)


def test_a_licence_without_a_count_is_one():
    assert request("-L", "ansys,matlab@server:2,comsol*3").spec.licenses == ("ansys:1", "matlab@server:2", "comsol:3")


@pytest.mark.parametrize(
    ("types", "notices"),
    [
        ("begin", "BEGIN"),
        ("FAIL,time_limit_80,ARRAY_TASKS", "FAIL,TIME_LIMIT_80,ARRAY_TASKS"),
        ("ALL,STAGE_OUT", "BEGIN,END,FAIL,REQUEUE,INVALID_DEPEND"),
        ("NONE", ""),
    ],
)
def test_mail_types_choose_the_notices(types, notices):
    spec = request(f"--mail-type={types}", "--mail-user=ann@example.org").spec
    assert (extras.show_mail_types(spec), spec.email_address) == (notices, "ann@example.org")


@pytest.mark.parametrize(
    ("words", "directive", "choice"),
    [([], "#@ x11 = 1", "batch"), ([], "# @ x11=0", None), (["--x11=last"], "#@ x11 = 0", "last"), ([], "", None)],
)
def test_only_a_job_with_x11_loses_the_submitters_display(monkeypatch, words, directive, choice):
    monkeypatch.setenv("DISPLAY", ":7")
    spec = request(*words, script=f"#!/bin/sh\n{directive}\n").spec
    assert (spec.x11, spec.env["DISPLAY"]) == (choice, None if choice else ":7")


def test_gpus_are_given_and_shown(cluster):
    cluster.packhorse("up", "--nodes", 1, "--cores", 2, "--gpus", 3)
    cluster.cluscfg("setparams", "Licenses=Ansys:1")
    cluster.packhorse("sbatch", "--gres=gpu:2", "-Lansys", "--wrap", until_file("go"))
    wait_until(lambda: cluster.info(1).gpus, "the job to start")
    cluster.packhorse("sbatch", "-G2", "--wrap", "true")
    shown = cluster.packhorse("squeue", "-h", "-Si", "-o%t %b %W").stdout
    assert shown.splitlines() == ["R gres:gpu:2 ansys:1", "PD gres:gpu:2 (null)"]
    assert cluster.packhorse("sinfo", "-h", "-pComputeNodes", "-OGres,GresUsed").stdout.split() == ["gpu:3", "gpu:2"]
    assert "Gres=gpu:3" in cluster.packhorse("scontrol", "show", "node").stdout
    assert "TresPerNode=gres:gpu:2" in cluster.packhorse("scontrol", "show", "job", 1).stdout
    (cluster.work / "go").touch()
    for command in (["run", "--gpus", 2], ["srun", "-G2"]):
        assert len(cluster.packhorse(*command, "printenv", "CUDA_VISIBLE_DEVICES").stdout.split(",")) == 2


def test_steps_that_run_together_get_different_gpus(cluster):
    cluster.packhorse("up", "--nodes", 1, "--cores", 2, "--gpus", 2)
    step = "srun -n1 -G1 sh -c 'touch gpu$CUDA_VISIBLE_DEVICES; until test -e gpu0 -a -e gpu1; do sleep 0.05; done'"
    script = f"{step} & {step}; wait; srun -n1 printenv CUDA_VISIBLE_DEVICES; ! srun -n1 -G3 true"
    cluster.packhorse("sbatch", "--wait", "-n2", "-G2", "-oout", "--wrap", script)
    assert cluster.lines("out")[0] == "0,1"
    assert "too few GPUs" in cluster.lines("out")[1]

"""psij, simple_slurm, batchspawner and ReFrame, and the calls of Nextflow."""

import json

from packhorse.model.api import JobChange
from tests.slurm.test_commands import client_of
from tests.support.clients import PROGRAMS
from tests.support.cluster import wait_until

NEXTFLOW = """#!/bin/bash
#SBATCH -J nf-demo_(1)
#SBATCH -o {folder}/.command.log
#SBATCH --no-requeue
#SBATCH --signal B:USR2@30
#SBATCH -c 2
#SBATCH -t {limit}
#SBATCH --mem 512M
#SBATCH -p ComputeNodes
trap 'echo warned; exit 140' USR2
echo $SLURM_JOB_NAME $SLURM_CPUS_PER_TASK
sleep 600 & wait
"""


def test_psij_gets_each_jobs_state_exit_code_and_output(slurm):
    report = slurm.program("with_psij.py", env={"ONLY_HERE": "set"})
    assert [report.pop(name)[0] for name in ("killed", "canceled")] == ["CANCELED", "CANCELED"]
    assert report == {
        "bare": ["COMPLETED", 0, ["unset"]],
        "fails": ["FAILED", 3, []],
        "spread": ["COMPLETED", 0, ["node1", "node1", "node2", "node2"]],
        "gpus": ["COMPLETED", 0, ["2"]],
    }


def test_simple_slurm_submits_lists_signals_and_cancels(slurm):
    report = slurm.program("with_simple_slurm.py")
    assert report["row"].items() >= {"NAME": "a,b", "ST": "R", "NODES": "1", "CPUS": "2"}.items()
    assert (report["status"], slurm.lines("element-3"), slurm.lines("element-4")) == (3, ["3"], ["4"])
    wait_until(lambda: slurm.states("--name=canceled") == {"canceled": "CANCELLED by 0"}, "the job to be canceled")


def test_batchspawner_starts_and_stops_a_server_and_sees_one_die(slurm):
    report = slurm.program("with_batchspawner.py")
    assert report.pop("host") in ("node1", "node2")
    assert (report, slurm.lines("stopped")) == ({"running": [None, None], "ended": [1, 1]}, ["root"])


def test_reframe_sizes_a_check_to_the_cluster_and_fails_those_whose_jobs_end_badly(slurm):
    files = "-C", PROGRAMS / "reframe_site.py", "-c", PROGRAMS / "reframe_checks.py", "--report-file=report.json"
    log = slurm.client("reframe", *files, "--flex-alloc-nodes=all", "--run", status=1)
    cases = json.loads((slurm.work / "report.json").read_text())["runs"][0]["testcases"]
    assert {case["name"]: (case["result"], case["job_exitcode"]) for case in cases} == {
        "EveryNode": ("pass", 0),
        "Fails": ("fail", 3),
        "Canceled": ("fail", 0),
    }, log


def test_the_calls_of_nextflow_submit_list_warn_and_cancel(slurm):
    def submit(limit):
        (folder := slurm.work / limit.replace(":", "")).mkdir()
        (folder / ".command.run").write_text(NEXTFLOW.format(folder=folder, limit=limit))
        return slurm.run("sbatch", ".command.run", cwd=folder).stdout.removeprefix("Submitted batch job ").strip()

    def states():
        words = "squeue", "--noheader", "-o", "%i %t", "-t", "all", "-p", "ComputeNodes", "-u", "root"
        return dict(line.split() for line in slurm.run(*words).stdout.splitlines())

    long, short = submit("01:00:00"), submit("02:00:00")
    wait_until(lambda: slurm.lines("010000/.command.log") and slurm.lines("020000/.command.log"), "the scripts")
    assert (states()[long], states()[short]) == ("R", "R")
    slurm.run("scancel", long)
    with client_of(slurm) as client:  # Its warning is then due. Slurm's commands have no limit that short.
        client.modify_job(int(short), JobChange(spec={"runtime": 30}))
    wait_until(lambda: (states()[long], states()[short]) == ("CA", "F"), "the jobs to end")
    assert slurm.lines("020000/.command.log") == ["nf-demo_(1) 2", "warned"]

import re

import pytest

from tests.support.clients import PROGRAMS

OPTIONS = "--executor=slurm --jobs=4 --keep-going --seconds-between-status-checks=1 --slurm-efficiency-report"


@pytest.mark.timeout(400)  # Each job starts Snakemake twice, and each idle poll makes the next one 10 s later.
def test_snakemake_runs_a_workflow_and_sees_the_jobs_that_fail_or_are_killed(slurm):
    slurm.packhorse("quota", "set", "project:lab", "members=*")  # It refuses an account that sacctmgr does not list.
    words = "snakemake", "total", "fails", "killed", "-s", PROGRAMS / "Snakefile", *OPTIONS.split()
    log = slurm.client(*words, "--slurm-init-seconds-before-status-checks=1", status=1)
    assert slurm.lines("total") == ["gpus 2", "cores 2 lab"], log
    assert sorted(set(re.findall(r"SLURM status is: '(\w+)'", log))) == ["FAILED", "OUT_OF_MEMORY"], log
    (report,) = slurm.work.glob("efficiency_report_*.csv")
    assert "rule_total" in report.read_text()

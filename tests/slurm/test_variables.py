"""The variables that Slurm's commands read, and those by which sbatch's options reach its steps."""

import gzip
import re
from pathlib import Path

import pytest

from packhorse.client import templates
from packhorse.model.templates.template import Item, Template
from packhorse.slurm import tool, variables
from packhorse.slurm.commands import salloc, sbatch, scancel, scontrol, sinfo, squeue, srun
from tests.slurm import test_commands as commands
from tests.slurm.test_options import request

TABLES = {
    "sbatch": (sbatch.COMMAND, variables.SBATCH),
    "srun": (srun.COMMAND, variables.SRUN_ALONE | variables.SRUN_IN_JOB),
    "salloc": (salloc.COMMAND, variables.SALLOC),
    "scancel": (scancel.COMMAND, variables.SCANCEL),
    "squeue": (squeue.COMMAND, variables.SQUEUE),
    "sinfo": (sinfo.COMMAND, variables.SINFO),
    "scontrol": (scontrol.COMMAND, variables.SCONTROL),
}


@pytest.mark.parametrize("name", TABLES)
def test_each_variable_sets_its_option_or_is_refused_or_noted(name):
    command, table = TABLES[name]
    for variable, option in table.items():
        try:
            arguments = command.from_variables({variable: "1"}, table)
        except tool.Failure as refusal:
            assert variable in refusal.args[0]
        else:
            assert (list(arguments.values), arguments.ignored) in (([option], []), ([], [variable]))


@pytest.mark.parametrize("name", ["sbatch", "srun", "salloc"])
def test_no_input_variable_of_slurms_manual_is_missing(name):
    if not (page := Path(f"/usr/share/man/man1/{name}.1.gz")).exists():
        pytest.skip("Slurm's manual is not installed")
    text = gzip.decompress(page.read_bytes()).decode()
    if "tres\\-per\\-task" in text:
        pytest.skip("The manual is that of a later Slurm")
    section = text.partition('.SH "INPUT ENVIRONMENT VARIABLES"')[2].partition("\n.SH")[0]
    listed = set(re.findall(r"^\.TP.*\n\\fB([A-Z0-9_]+)", section, re.MULTILINE))
    assert len(listed) > 40
    assert listed - TABLES[name][1].keys() <= {"SLURM_EXIT_ERROR", "SLURM_JOB_ID", "SLURM_UMASK"}  # Read on their own.


def test_an_error_exits_with_slurm_exit_error(monkeypatch):
    monkeypatch.setenv("SLURM_EXIT_ERROR", "63")
    assert tool.run("sbatch", ["/no/such/script"]) == 63


def test_mail_types_add_up_and_other_repeats_replace():
    script = "#!/bin/sh\n#SBATCH --mail-type=BEGIN -x a --gres=gpu:4 --export=A=1\n#SBATCH --mail-type=FAIL\n"
    job = request("--mail-type=END", "--mail-type=NONE", "-xb", "--gres=gpu:1", "--export=B=2", script=script)
    assert (job.spec.notify_on_start, job.spec.notify_on_completion) == (True, True)
    assert (job.spec.excluded_nodes, job.tasks[0].gpus, job.spec.env.keys() & {"A", "B"}) == (("b",), 1, {"B"})
    assert scancel.COMMAND.parse(["-u", "bob", "--me"]).values == {"me": ""}


def test_the_options_of_sbatch_reach_its_steps(shared):
    (shared.work / "step.log").write_text("before\n")
    line = """export OWN=own
    srun -o step.log /bin/sh -c 'echo [$OWN] $KEPT'
    srun --export=ALL --open-mode=truncate -o other.log /bin/sh -c 'echo [$OWN]'
    srun --ntasks-per-node=1 /bin/echo rank
    SLURM_JOB_NUM_NODES=1 srun -n2 /usr/bin/printenv SLURM_NODEID
    umask"""
    words = "-W", "-N2", "-n4", "--open-mode=append", "--export=KEPT=kept", "-o", "out", "--wrap", line
    done = shared.packhorse("sbatch", *words, env={"SBATCH_HINT": "nomultithread", "SLURM_UMASK": "027"})
    assert done.stderr == "sbatch: Packhorse ignores SBATCH_HINT\n"
    assert (shared.work / "step.log").read_text() == "before\n" + "[] kept\n" * 4
    assert (shared.work / "other.log").read_text() == "[own]\n" * 4
    warning, *rest = (shared.work / "out").read_text().splitlines()
    assert ("Ignoring --ntasks-per-node" in warning, rest) == (True, ["rank"] * 4 + ["0", "0", "0027"])


def test_srun_outside_a_job_reads_the_jobs_options_from_variables(shared):
    given = {"SLURM_NTASKS": "3", "SLURM_TIMELIMIT": "7", "SLURM_JOB_NAME": "given", "SLURM_CPU_BIND": "cores"}
    done = shared.packhorse("srun", "echo", "rank", env=given)
    assert (done.stdout, "Packhorse ignores SLURM_CPU_BIND" in done.stderr) == ("rank\n" * 3, True)
    assert commands.squeue(shared, "-h", "-tall", "-ngiven", "-o%l") == ["7:00"]
    assert "nowhere" in shared.packhorse("srun", "true", env={"SLURM_PARTITION": "nowhere"}, status=1).stderr


def test_scancel_spares_what_its_variables_and_the_exact_name_rule_out(shared):
    for name in ("Fit", "fit", "other"):
        commands.sbatch(shared, "-J", name, "--begin=now+1hour", "--wrap=true")
    shared.packhorse("scancel", "--me", env={"SCANCEL_NAME": "fit"})
    assert commands.squeue(shared, "-h", "-o%j") == ["Fit", "other"]


def test_a_signal_is_refused_if_a_template_would_make_it_due(shared):
    with commands.client_of(shared) as client:
        templates.create_template(client, Template(name="Short", items={"RuntimeSeconds": Item(default="600")}))
    words = "--qos=Short", "--signal=B:USR1@3", "-o/dev/null", "--wrap=true"
    assert "The job template Short sets one" in shared.packhorse("sbatch", *words, status=1).stderr
    assert commands.shown(shared, "job", commands.sbatch(shared, "-t0", *words))["TimeLimit"] == "UNLIMITED"

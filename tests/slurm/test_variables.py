"""The variables that Slurm's commands read, and those by which sbatch's options reach its steps."""

import re

import pytest

from packhorse.client import templates
from packhorse.model.templates.template import Item, Template
from packhorse.slurm import tool
from packhorse.slurm.commands import scancel
from tests.slurm import test_commands as commands
from tests.slurm.test_options import request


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
    done = shared.packhorse("sbatch", *words, env={"SBATCH_MEM_BIND": "local", "SLURM_UMASK": "027"})
    assert done.stderr == "sbatch: Packhorse ignores SBATCH_MEM_BIND\n"
    assert (shared.work / "step.log").read_text() == "before\n" + "[] kept\n" * 4
    assert (shared.work / "other.log").read_text() == "[own]\n" * 4
    warning, *rest = (shared.work / "out").read_text().splitlines()
    assert ("Ignoring --ntasks-per-node" in warning, rest) == (True, ["rank"] * 4 + ["0", "0", "0027"])


def test_srun_outside_a_job_reads_the_jobs_options_from_variables(shared):
    given = {"SLURM_NTASKS": "3", "SLURM_TIMELIMIT": "7", "SLURM_JOB_NAME": "given", "SLURM_MEM_BIND": "local"}
    done = shared.packhorse("srun", "echo", "rank", env=given)
    assert (done.stdout, "Packhorse ignores SLURM_MEM_BIND" in done.stderr) == ("rank\n" * 3, True)
    assert commands.squeue(shared, "-h", "-tall", "-ngiven", "-o%l") == ["7:00"]
    assert "nowhere" in shared.packhorse("srun", "true", env={"SLURM_PARTITION": "nowhere"}, status=1).stderr


def test_scancel_spares_what_its_variables_and_the_exact_name_rule_out(shared):
    for name in ("Fit", "fit", "other"):
        commands.sbatch(shared, "-J", name, "--begin=now+1hour", "--wrap=true")
    shared.packhorse("scancel", "--me", env={"SCANCEL_NAME": "fit"})
    assert commands.squeue(shared, "-h", "-o%j") == ["Fit", "other"]


def test_a_warning_signal_goes_with_a_templates_time_limit_or_with_none(shared):
    with commands.client_of(shared) as client:
        templates.create_template(client, Template(name="Short", items={"RuntimeSeconds": Item(default="600")}))
    words = "--qos=Short", "--signal=B:USR1@3", "-o/dev/null", "--wrap=true"
    spec = shared.info(commands.sbatch(shared, *words)).spec
    assert (spec.runtime, spec.warning_signal.seconds) == (600, 3)
    assert commands.shown(shared, "job", commands.sbatch(shared, "-t0", *words))["TimeLimit"] == "UNLIMITED"


@pytest.mark.parametrize("interpreter", ["/bin/sh", "/bin/bash"])
def test_a_script_knows_its_pid_and_starts_alike_whether_or_not_the_runner_forks(shared, interpreter):
    script = f'#!{interpreter}\n[ "$SLURM_TASK_PID" = $$ ] && printf "[%s]\\0" "$@" && env -0\n'
    (shared.work / "script").write_text(script)
    special = {"IFS": ":", "PS1": "$ ", "OPTIND": "3", "SHLVL": "4", "OLDPWD": "/tmp", "LINES_OF_MINE": "a\nb"}

    def seen(**more):
        shared.packhorse("sbatch", "-W", "-o", "out", "script", "a b", "", "$x", env=special | more)
        found = (shared.work / "out").read_text().split("\0")
        assert found[:3] == ["[a b]", "[]", "[$x]"]
        variables = dict(entry.split("=", 1) for entry in found[3:-1])
        return {name: "" if re.search("SLURM|CCP|PACKHORSE", name) else value for name, value in variables.items()}

    spawned, forked = seen(), seen(**{"BASH_FUNC_mine%%": "() { :; }"})
    assert (forked.pop("BASH_FUNC_mine%%", None) or interpreter == "/bin/sh") and spawned == forked

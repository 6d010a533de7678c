"""A job starts as a child of the submitting shell would, by every command."""

import os
import re
import sys

import pytest

from tests.support.cluster import needs_program

ROADS = {
    "run": "packhorse run -- ./probe",
    "sbatch": "sbatch -Q -W -o out probe; cat out",
    "srun": "srun -Q ./probe",
    "salloc": "salloc -Q ./probe",
    "srun in salloc": "salloc -Q srun ./probe",
    "srun in sbatch": "printf '#!/bin/bash\\nsrun ./probe\\n:' | sbatch -Q -W -o out; cat out",
}
ADDED = re.compile(
    r"(CCP|SLURMD?|PACKHORSE|HYDRA|OMPI|PRTE|PMIX?|MPIR|WCF|SRUN)_.*|.*_NUM_THREADS|MASTER_ADDR"
    r"|TMPDIR|HOSTNAME|ENVIRONMENT|_|SHLVL"
)
PROBE = """#!/bin/bash
printf 'state=%s\\0' "$(pwd; umask; ulimit -Ss; ulimit -Sn; ulimit -Sc; ulimit -St; greet)"
cat /proc/$$/environ
"""


@pytest.fixture
def shell(shared):
    """Runs a line in bash, in a linked folder, with the shims and an awkward environment."""
    (shared.work / "real").mkdir()
    (shared.work / "link").symlink_to("real")
    (probe := shared.work / "real/probe").write_text(PROBE)
    probe.chmod(0o755)
    shared.packhorse("shims", "shims")
    kept = [f"{name}={shared.env[name]}" for name in ("PACKHORSE_HOME", "PACKHORSE_SYSTEM_DIR")]
    odd = ["a.b-c=1", "EMPTY=", b"BYTES=\xff\n\xe9", f"PATH={shared.work}/shims:{shared.env['PATH']}"]
    prelude = (
        "cd link; unset OLDPWD; umask 027; ulimit -Ss 4321; ulimit -Sn 777; greet() { echo hello; }; export -f greet\n"
    )

    def run(line):
        said = shared.run("env", "-i", *kept, *odd, needs_program("bash"), "-c", prelude + line + "\n:").stdout
        pairs = (entry.partition("=") for entry in said.split("\0") if entry)
        return {name: value for name, _, value in pairs if not ADDED.fullmatch(name)}

    return run


@pytest.mark.parametrize("road", ROADS)
def test_a_job_sees_what_a_child_of_the_shell_sees(shell, road):
    expected = shell("./probe")
    assert "hello" in expected["state"] and "/link\n" in expected["state"] and "HOME" not in expected
    assert shell(ROADS[road]) == expected


def test_a_limit_that_a_runner_could_not_bear_reaches_only_the_task_and_only_that_job(shell):
    assert shell("ulimit -St 1234; " + ROADS["run"])["state"].split()[-2] == "1234"
    assert shell(ROADS["run"])["state"] == shell("./probe")["state"]


@pytest.mark.skipif(os.getuid(), reason="needs root")
def test_a_job_runs_in_the_submitters_current_group(shared):
    assert shared.packhorse("run", "--", "id", "-g", group=54321).stdout == "54321\n"
    assert shared.packhorse("run", "--", "id", "-g").stdout == f"{os.getgid()}\n"


def test_a_wrapper_works_where_no_interpreter_line_can_name_the_python(shared):
    (shared.work / "two words").symlink_to(sys.prefix)
    shared.run(shared.work / "two words/bin/python", "-m", "packhorse", "shims", "shims")
    said = shared.run(
        "shims/srun", "-Q", "printenv", "a.b", "BASH_FUNC_f%%", env={"a.b": "1", "BASH_FUNC_f%%": "() { :; }"}
    )
    assert said.stdout == "1\n() { :; }\n"


def test_cluster_variables_that_differ_in_letter_case_are_apart(shared):
    shared.cluscfg("setenvs", "some_proxy=a")
    assert "some_proxy is another variable" in shared.cluscfg("setenvs", "SOME_PROXY=b").stderr
    assert shared.packhorse("run", "--", "printenv", "some_proxy", "SOME_PROXY").stdout == "a\nb\n"
    shared.cluscfg("setenvs", "SOME_PROXY=")
    assert "some_proxy=a" in shared.cluscfg("listenvs").stdout
    shared.cluscfg("setenvs", "some_proxy=")

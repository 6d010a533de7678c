"""The scripts in examples/hooks, run as they are shipped. Only their settings file is the test's."""

import pwd
import shutil
import stat
import tomllib
from pathlib import Path

import pytest

from tests.hooks.bench import EXAMPLES, install_plugin
from tests.support.cluster import needs_program, until_file, wait_until


@pytest.fixture
def examples(site):
    """Each node has folders of its own under the test's."""
    folder = shutil.copytree(EXAMPLES, site.work / "examples")
    for name in ("n1", "n2"):
        for kind in ("disk", "memory", "vendors"):
            (site.work / name / kind).mkdir(parents=True)
    own = f"{site.work}/$SLURMD_NODENAME"
    with (folder / "settings").open("a") as file:
        file.write(f"SCRATCH={own}/disk MEMORY={own}/memory MIN_FREE_MB=1\n")
        file.write(f"OPENCL_VENDORS={own}/vendors OPENCL_CPU_DRIVER={site.work}/pocl.icd\n")
    return folder


@pytest.mark.parametrize("script", ["check-node", "drain-and-requeue"])
def test_a_sick_node_is_drained_and_the_job_finishes_elsewhere(site, examples, script):
    (site.work / "n1/disk").rmdir()
    site.set(Prolog=examples / script)
    site.cluster.packhorse("node", "offline", "n2")  # So that the job tries n1 first.
    job = site.sbatch("echo $SLURMD_NODENAME $SLURM_RESTART_COUNT | tee -a runs")
    wait_until(lambda: "n1" in site.reasons() and site.client.job(job).state == "Queued", "the requeue")
    site.client.bring_online("n2")

    assert site.output(job) == site.cluster.lines("runs") == ["n2 1"]
    assert site.reasons().keys() == {"n1"}
    assert site.reasons()["n1"].endswith(f"{site.work}/n1/disk is missing or read-only")


@pytest.mark.parametrize("ending", ["finish", "forced cancel", "crash"])
@pytest.mark.parametrize("way", ["scripts", "setting"])
def test_scratch_folders_are_private_and_always_removed(site, examples, way, ending):
    if way == "scripts":
        site.set(Prolog=examples / "scratch-prolog", Epilog=examples / "scratch-epilog")
    else:
        site.set(JobScratch="true")
    fill = f'for f in "$TMPDIR" "$RAMDISK"; do mkdir -m 0 "$f/closed"; ln -s {examples} "$f/link"; done'
    job = site.sbatch(f"trap '' TERM; {fill}; echo $TMPDIR $RAMDISK > folders; {until_file('task.gate')}", "-w", "n1")
    folders = list(map(Path, wait_until(lambda: site.cluster.lines("folders"))[0].split()))

    memory = Path("/run/packhorse-scratch" if Path("/run/systemd/system").is_dir() else "/dev/shm")
    parents = [site.work / "n1/disk", site.work / "n1/memory"] if way == "scripts" else [Path("/tmp"), memory]
    assert [folder.parent for folder in folders] == parents
    for found in map(Path.stat, folders):
        assert (found.st_uid, stat.S_IMODE(found.st_mode)) == (pwd.getpwnam(site.user).pw_uid, 0o700)
    if ending == "crash":
        site.cluster.kill("n1")
    if ending == "forced cancel":
        site.cancel(job, force=True)
    else:
        site.open_gate("task")
    if ending == "crash":
        site.cluster.start_node("n1")
    site.wait(job, "Canceled" if ending == "forced cancel" else "Finished")
    assert not any(map(Path.exists, folders))
    assert (examples / "settings").exists()
    assert site.reasons() == {}


def test_a_jobs_variable_chooses_the_opencl_vendor(site, examples):
    clinfo = needs_program("clinfo")
    (site.work / "pocl.icd").write_text("libpocl.so.2\n")
    site.set(Prolog=examples / "opencl-prolog")

    def platforms(**variables):
        variables["OCL_ICD_VENDORS"] = str(site.work / "n1/vendors")
        return "\n".join(site.output(site.sbatch(f"{clinfo} -l", "-w", "n1", "--exclusive", env=variables)))

    assert "Portable Computing Language" in platforms(OPENCL_VENDOR="cpu")
    assert platforms() == ""


def test_the_example_plugin_renices_a_job_that_asks(site):
    project = tomllib.loads((EXAMPLES / "plugin/pyproject.toml").read_text())["project"]
    ((name, module),) = project["entry-points"]["packhorse.plugins"].items()
    install_plugin(site.cluster.plugins, name, module, (EXAMPLES / f"plugin/{module}.py").read_text())
    site.set(TaskPlugin=name)
    assert site.output(site.sbatch("echo $(nice) $NICENESS", "--renice=19")) == ["19 19"]
    site.wait(job := site.sbatch("true", "--renice=much"), "Failed")
    assert "ValueError" in site.history(job)

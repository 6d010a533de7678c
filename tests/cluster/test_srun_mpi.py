"""MPI under Slurm's commands, as an ordinary user on hosts that are network namespaces."""

import json
import pwd

import pytest

from tests.cluster.test_mpi import _free_nodes, implementation, site  # noqa: F401

pytestmark = pytest.mark.usefixtures("_free_nodes")


@pytest.fixture
def slurm(site, implementation):  # noqa: F811
    """Runs one of Slurm's commands where `mpiexec` and mpi4py mean one implementation."""
    settings = [f"{name}={value}" for name, value in implementation._env.items()]
    # The launcher runs on the head's host, whose name the nodes cannot resolve.
    settings.append("HYDRA_IFACE=eth0")

    def run(*words, status=0):
        words = *site.on("head"), "timeout", 20, site.python, "-P", "-m", "packhorse", *words
        if implementation._user:
            account = pwd.getpwuid(implementation.uid)
            words = *words[:2], f"--setuid={account.pw_uid}", f"--setgid={account.pw_gid}", *words[2:]
        done = site.run("env", *settings, *words, cwd=implementation.folder, status=None)
        assert status in (None, done.returncode), done.stderr
        return done

    run.program = f"{site.python} rank.py"
    return run


def hosts(output):
    ranks = json.loads(next(line for line in output.splitlines() if line.endswith("}]")))
    assert {rank["total"] for rank in ranks} == {sum(range(len(ranks) + 1))}
    return sorted(rank["host"] for rank in ranks)


def test_mpiexec_in_a_batch_script_starts_a_rank_for_each_task(slurm, implementation):  # noqa: F811
    for shape, nodes in (("-n2 -c2", 2), ("-n2 -N1", 1)):
        slurm("sbatch", "--wait", *shape.split(), "-o", "batch.out", f"--wrap=mpiexec {slurm.program}", status=None)
        found = hosts((implementation.folder / "batch.out").read_text())
        assert (len(found), len(set(found))) == (2, nodes)


def test_mpiexec_under_salloc_reaches_the_nodes_through_srun(slurm, implementation):  # noqa: F811
    # Called by its path, Open MPI puts its own folder first on PATH, and real Slurm's srun may be there.
    launcher = "mpiexec.openmpi" if implementation.folder.name == "openmpi" else "mpiexec"
    done = slurm("salloc", "-N2", "-n3", launcher, *slurm.program.split())
    assert (len(found := hosts(done.stdout)), set(found)) == (3, {"host-n1", "host-n2"})


def test_srun_starts_the_ranks_of_one_world(slurm):
    assert hosts(slurm("srun", "-n4", *slurm.program.split()).stdout) == ["host-n1"] * 2 + ["host-n2"] * 2


def test_one_task_of_srun_may_be_mpiexec(slurm):
    assert len(hosts(slurm("srun", "-c2", "mpiexec", *slurm.program.split()).stdout)) == 2

"""A real Slurm on loopback, for the tests that compare Packhorse with it."""

from contextlib import contextmanager
from pathlib import Path

from tests.support.cluster import needs_program

_SANDBOX = Path(__file__).parent / "slurm-sandbox"


@contextmanager
def real_slurm(cluster, folder, conf, nodes, cores, accounting=False):
    """Yields the variables that lead Slurm's commands to it. Its nodes are n1, n2 and so on."""
    for program in ("slurmctld", "slurmd", "munged", "ss", "ps", *(("slurmdbd", "mariadbd") if accounting else ())):
        needs_program(program)
    folder.mkdir()
    (folder / "extra.conf").write_text(conf)
    # Slurm binds to the address of the host's name, which must be on loopback.
    named = "unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "-"
    sizes = {"SLURM_SANDBOX_CPUS": str(cores), "SLURM_SANDBOX_ACCOUNTING": str(int(accounting))}
    cluster.run(*named, _SANDBOX, "start", folder, nodes, env=sizes)
    try:
        yield {"SLURM_CONF": str(folder / "slurm.conf")}
    finally:
        cluster.run(_SANDBOX, "stop", folder)

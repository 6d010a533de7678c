"""`srun ./solver` with real MPI libraries, over two hosts that are network namespaces."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.cluster.test_mpi import _free_nodes, site  # noqa: F401
from tests.support.cluster import needs_program, wait_until

pytestmark = pytest.mark.usefixtures("_free_nodes")

SYSTEM, OTHERS = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH")), Path(sys.prefix, "other-mpi")
"""`.ci/run` installs two wheels there, whose files would clash with Open MPI's."""
LIBRARIES = {
    "mpich": ("mpiexec.mpich", SYSTEM / "libmpich.so.12"),
    "mpich5": (OTHERS / "mpich/bin/mpiexec", OTHERS / "mpich/lib/libmpi.so.12"),
    "intel": (OTHERS / "impi-rt/bin/mpiexec.hydra", OTHERS / "impi-rt/lib/libmpi.so.12"),
    "openmpi": ("mpiexec.openmpi", SYSTEM / "libmpi.so.40"),
    "openmpi5": ("prterun", Path(sys.prefix, "lib/libmpi.so.40")),
}
SETTINGS = {
    "OMPI_MCA_mpi_yield_when_idle": 1,  # The ranks share fewer cores than they are.
    "UCX_TLS": "tcp,self",  # It would see that the hosts share a kernel, and go through memory.
    "FI_PROVIDER": "tcp",
}
# With no headers to compile against, it takes the handles from each family's binary interface.
RANK = """
import ctypes, glob, os, socket, sys, time
mpi = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
if hasattr(mpi, "ompi_mpi_comm_world"):
    world, integer, add = mpi.ompi_mpi_comm_world, mpi.ompi_mpi_int, mpi.ompi_mpi_op_sum
else:
    world, integer, add = 0x44000000, 0x4C000405, 0x58000003
rank, size, total = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
mpi.MPI_Init(None, None)
mpi.MPI_Comm_rank(world, ctypes.byref(rank))
mpi.MPI_Comm_size(world, ctypes.byref(size))
exec(sys.argv[2])
mpi.MPI_Allreduce(ctypes.byref(rank), ctypes.byref(total), 1, integer, add, world)
print(rank.value, size.value, total.value, socket.gethostname(), flush=True)
# MPICH 4.0 on UCX can hang if one rank finalizes while another is still in a call, so they meet outside MPI first.
open(f"{os.environ['SLURM_JOB_ID']}.{rank.value}.done", "w").close()
while len(glob.glob(f"{os.environ['SLURM_JOB_ID']}.*.done")) < size.value:
    time.sleep(0.01)
mpi.MPI_Finalize()
"""
WORLD = [f"{rank} 4 6 host-n{rank % 2 + 1}" for rank in range(4)]


def command(site, kind, options, body="pass", **more):  # noqa: F811
    program, library = LIBRARIES[kind]
    needs_program(str(program))
    settings = SETTINGS | more | ({"FI_PROVIDER_PATH": library.parent / "libfabric"} if kind == "intel" else {})
    srun = site.python, "-P", "-m", "packhorse", "srun", *options.split(), site.python, "-S", "-c", RANK, library, body
    return "env", *(f"{name}={value}" for name, value in settings.items()), *site.on("head"), "timeout", 30, *srun


@pytest.mark.parametrize("kind", LIBRARIES)
def test_ranks_on_two_nodes_are_one_world_and_an_abort_ends_it(site, kind):  # noqa: F811
    assert sorted(site.run(*command(site, kind, "-n4 -m cyclic"), cwd=site.work).stdout.splitlines()) == WORLD
    abort = "rank.value and mpi.MPI_Abort(world, 7); time.sleep(1000)"
    done = site.run(*command(site, kind, "-N2", abort), cwd=site.work, status=7)
    assert "task 1: it called MPI_Abort with the code 7" in done.stderr


@pytest.mark.parametrize("kind", LIBRARIES)
def test_one_task_is_a_world_of_one(site, kind):  # noqa: F811
    assert site.run(*command(site, kind, "-w n1"), cwd=site.work).stdout == "0 1 0 host-n1\n"


def test_intel_mpi_speaks_version_2_through_slurms_library(site):  # noqa: F811
    if not (library := SYSTEM / "libpmi2.so.0").exists():
        needs_program("libpmi2-0")
    words = command(site, "intel", "-n4 -m cyclic --mpi=pmi2", I_MPI_PMI_LIBRARY=library)
    assert sorted(site.run(*words, cwd=site.work).stdout.splitlines()) == WORLD


def test_open_mpi_outlives_the_head_and_leaves_no_files(site):  # noqa: F811
    body = "print(os.environ['OMPI_MCA_btl_vader_backing_directory'], file=open('folders', 'a'), flush=True)\n"
    body += "while not os.path.exists('gate'): time.sleep(0.05)"
    with site.popen(*command(site, "openmpi", "-n4 -m cyclic", body), cwd=site.work, stdout=subprocess.PIPE) as step:
        wait_until(lambda: len(site.lines(site.work / "folders")) == 4, "the ranks")
        folders = [f"/proc/{site.pid('n1')}/root{each}" for each in site.lines(site.work / "folders")]
        assert sum(map(os.path.exists, folders)) == 2
        site.kill()
        (site.work / "gate").touch()
        site.start_head()
        assert (sorted(os.fsdecode(step.communicate(timeout=60)[0]).splitlines()), step.returncode) == (WORLD, 0)
    assert not any(map(os.path.exists, folders))

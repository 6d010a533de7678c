"""`srun -n2` of an MPI hello, beside a private Slurm. It needs root, slurm-wlm and libpmix-dev."""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
from functools import partial
from pathlib import Path

from run import BIN, command, interleaved, print_heading, report, seconds, throw_away_home
from slurm_peer import private_slurm

LIBRARIES = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"))
HELLO = """
import ctypes, sys
mpi, size = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL), ctypes.c_int()
mpi.MPI_Init(None, None)
mpi.MPI_Comm_size(getattr(mpi, "ompi_mpi_comm_world", 0x44000000), ctypes.byref(size))
print(size.value)
mpi.MPI_Finalize()
"""
PROGRAMS = {
    "MPICH on two nodes": ("pmi2", 2, [sys.executable, "-S", "-c", HELLO, str(LIBRARIES / "libmpich.so.12")]),
    "Open MPI on one": ("pmix", 1, [sys.executable, "-S", "-c", HELLO, str(LIBRARIES / "libmpi.so.40")]),
    "echo on two": ("none", 2, ["/bin/echo", "2"]),
}
"""Each with the --mpi that Slurm needs. Packhorse gets none. Slurm's PMIx fails where two nodes share a machine."""


def hello(srun: list[str], program: list[str], variables: dict[str, str]) -> float:
    def run() -> None:
        done = subprocess.run([*srun, "-n2", *program], capture_output=True, env=variables, check=False)
        assert (done.returncode, done.stdout) == (0, b"2\n2\n"), done

    return seconds(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    # Both clusters have their nodes on this machine, so both go through loopback.
    os.environ.update(OMPI_MCA_btl="self,tcp", OMPI_MCA_btl_tcp_if_include="lo", UCX_NET_DEVICES="lo")
    with throw_away_home(), tempfile.TemporaryDirectory() as folder:
        command("packhorse", "up", "--nodes", "2", "--cores", "2")
        own = dict(os.environ)
        with private_slurm(Path(folder, "slurm"), 2, 2):
            print_heading()
            for name, (kind, nodes, program) in PROGRAMS.items():
                ours, theirs = interleaved(
                    partial(hello, [str(BIN / "packhorse"), "srun", f"-N{nodes}"], program, own),
                    partial(hello, ["srun", f"--mpi={kind}", f"-N{nodes}"], program, dict(os.environ)),
                    rounds,
                )
                report(f"srun -n2, {name}", f"{ours * 1000:.0f} ms", f"{theirs * 1000:.0f} ms", ours / theirs, "<=", 1)


if __name__ == "__main__":
    main()

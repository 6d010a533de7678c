"""A private Slurm that is tuned for short jobs. It needs root and Debian's slurm-wlm."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from run import TRUE, seconds

SANDBOX = Path(__file__).parents[1] / "tests/support/slurm-sandbox"
TUNING = "SchedulerParameters=batch_sched_delay=0\nEpilog=/bin/true\nMaxArraySize=100001\nMaxJobCount=200000\n"


def slurm(*words: str) -> str:
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


@contextmanager
def private_slurm(folder: Path, nodes: int, cpus: int) -> Iterator[None]:
    folder.mkdir()
    (folder / "extra.conf").write_text(TUNING)
    os.environ.update(SLURM_SANDBOX_CPUS=str(cpus), SLURM_CONF=str(folder / "slurm.conf"))
    # Slurm binds to the address of the host's name, which must be on loopback.
    named = "unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "-"
    slurm(*named, str(SANDBOX), "start", str(folder), str(nodes))
    try:
        yield
    finally:
        slurm(str(SANDBOX), "stop", str(folder))


def array_rate(count: int) -> float:
    """`sbatch --wait` looks ever more rarely, which would count against Slurm."""
    job = []

    def run() -> None:
        job.append(slurm("sbatch", "--parsable", f"--array=1-{count}", "--output=/dev/null", f"--wrap={TRUE}").strip())
        while slurm("squeue", "--noheader"):
            time.sleep(0.25)

    rate = count / seconds(run)
    states = slurm("squeue", "--noheader", "--array", "--states=all", "--format=%T", f"--jobs={job[0]}")
    assert states.split() == ["COMPLETED"] * count
    return rate

"""What a real Slurm has given the pilot that runs this."""

import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress

from packhorse.model.api.node_pools import Grant
from packhorse.model.errors import PackhorseError
from packhorse.slurm.pool.programs import real_program

PREFIXES = ("SLURM", "SBATCH_", "SRUN_", "PMI_", "PMIX_")
"""Of the variables that would lead `srun` or `mpirun` to act on the outer allocation."""
_ASK_SECONDS = 10


def read(variables: Mapping[str, str]) -> Grant:
    def number(name: str) -> int:
        return int(value) if (value := variables.get(name, "")).isdigit() else 0

    cores = number("SLURM_CPUS_ON_NODE")
    if not cores:
        raise PackhorseError("A pilot runs only inside an allocation of Slurm's, and SLURM_CPUS_ON_NODE is not set.")
    gpus, visible = number("SLURM_GPUS_ON_NODE"), variables.get("CUDA_VISIBLE_DEVICES", "")
    return Grant(
        rank=number("SLURM_NODEID"),
        cores=cores,
        memory_mb=number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * cores or None,
        gpus=f"{visible}," if gpus and visible.count(",") + 1 == gpus and visible else str(gpus),
        seconds_left=_seconds_left(variables),
    )


def _seconds_left(variables: Mapping[str, str]) -> float | None:
    """Slurm may have granted less than was asked for, and a prolog may have used some."""
    with suppress(OSError, subprocess.TimeoutExpired):
        if squeue := real_program("squeue", variables.get("PATH", os.defpath)):
            words = squeue, "--noheader", f"--jobs={variables.get('SLURM_JOB_ID')}", "--format=%L"
            printed = subprocess.run(words, capture_output=True, env=variables, timeout=_ASK_SECONDS).stdout
            if found := re.fullmatch(rb"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", printed.strip()):
                days, hours, minutes, seconds = map(int, found.groups(b"0"))
                return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return None

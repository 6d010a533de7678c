"""The rows of `salloc`."""

from packhorse.slurm.options import Command
from packhorse.slurm.rows import advisory, refused, works
from packhorse.slurm.tables import common, job, layout, timing

_OWN = (
    advisory("--bell", "The bell is never rung.", "*_BELL"),
    works("--no-bell", "Do not ring the bell.", "*_NO_BELL"),
    refused("-I,--immediate[=SECONDS]", "It always waits.", "*_IMMEDIATE"),
    advisory("SLURM_EXIT_IMMEDIATE", "It always waits."),
    refused("-K,--kill-command[=SIGNAL]", "The command goes on.", "*_KILL_CMD"),
    refused("--no-shell", "An allocation ends with its salloc. Submit `sbatch --wrap 'sleep infinity'` instead."),
)

COMMAND = Command(
    "salloc",
    "[COMMAND [ARGUMENT...]]",
    "Hold cores while a command, by default your shell, runs here. `srun` starts tasks on them.",
    (*_OWN, *job.OPTIONS, *timing.OPTIONS, *layout.OPTIONS, *common.JOB_OR_STEP),
    submits=True,
)

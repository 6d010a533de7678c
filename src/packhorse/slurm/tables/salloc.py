"""The rows of `salloc`."""

from packhorse.slurm.options import Command
from packhorse.slurm.rows import works
from packhorse.slurm.tables import common, job, layout, timing

_OWN = (
    works("--bell", "Ring the terminal's bell when the cores are granted.", "*_BELL"),
    works("--no-bell", "Do not ring it. This is the default.", "*_NO_BELL"),
    works("-I,--immediate[=SECONDS]", "Give up if the cores cannot be had within a second, or so many.", "*_IMMEDIATE"),
    works("SLURM_EXIT_IMMEDIATE", "The exit status when --immediate gives up."),
    works(
        "-K,--kill-command[=SIGNAL]",
        "Signal the command when the job ends: HUP on a terminal, else TERM.",
        "*_KILL_CMD",
    ),
    works("--no-shell", "Run no command and exit. The job holds its cores until it is canceled or out of time."),
)

COMMAND = Command(
    "salloc",
    "[COMMAND [ARGUMENT...]]",
    "Hold cores while a command, by default your shell, runs here. `srun` starts tasks on them.",
    (*_OWN, *job.OPTIONS, *timing.OPTIONS, *layout.OPTIONS, *common.JOB_OR_STEP),
    submits=True,
)

"""The rows of `sbatch`."""

from packhorse.slurm.options import Command
from packhorse.slurm.rows import refused, works
from packhorse.slurm.tables import common, job, layout, timing

_OWN = (
    works("-a,--array=INDICES[%LIMIT]", "A job for each index, as in 0-15:4,20. At most LIMIT run.", "*_ARRAY_INX"),
    works("-e,--error=FILE", "Where standard error goes, if not with the output.", "*_ERROR"),
    works("--export=WHICH", "The variables to pass on: ALL, NONE, NIL, or a list of NAME and NAME=VALUE.", "*_EXPORT"),
    works("--ignore-pbs", "Do not read #PBS and #BSUB lines.", "*_IGNORE_PBS"),
    works("-i,--input=FILE", "What the script reads.", "*_INPUT"),
    works("--no-requeue", "Never run the job again once it has begun.", "*_NO_REQUEUE"),
    works("--open-mode=append|truncate", "Whether the output files are added to or overwritten.", "*_OPEN_MODE"),
    works("-o,--output=FILE", "Where output goes: by default slurm-%j.out, or slurm-%A_%a.out.", "*_OUTPUT"),
    works("--parsable", "Print only the job's id."),
    works("--requeue[=expedite]", "Let the job run again after a fault. This is the default.", "*_REQUEUE"),
    works("-W,--wait", "Wait for the job, and exit as it does.", "*_WAIT"),
    works("--wrap=LINE", "Run this with sh instead of a script."),
    works("--export-file=FILE|FD", "Pass on the variables in this file, each of which ends with a NUL."),
    refused("--batch=GROUPS", "The script runs on the job's first node, whatever its groups.", "*_BATCH"),
)

COMMAND = Command(
    "sbatch",
    "[SCRIPT [ARGUMENT...]]",
    "Submit a batch script, from a file or from standard input.",
    (*_OWN, *job.OPTIONS, *timing.OPTIONS, *layout.OPTIONS, *common.JOB_OR_STEP),
    submits=True,
)

"""The rows that say when a new job may start and how it is to end. Within a job, srun does not read their variables."""

from packhorse.slurm.rows import refused, works

_NOT_BUILT = "It is not built yet."

OPTIONS = (
    works("-b,--begin=TIME", "Do not start before this time, such as 16:00, now+1hour or 2030-01-20T12:00."),
    works(
        "-d,--dependency=TYPE:ID,...",
        "Wait for other jobs: after, afterany, afterok, afternotok or singleton.",
        "srun:SLURM_DEPENDENCY",
    ),
    works("--signal=SIGNAL@SECONDS", "Only for a job with no time limit.", "*_SIGNAL", only="sbatch"),
    refused("--signal=SIGNAL@SECONDS", _NOT_BUILT, "*_SIGNAL", only="srun salloc"),
    refused("--deadline=TIME", _NOT_BUILT),
    refused("-H,--hold", _NOT_BUILT),
    refused("--kill-on-invalid-dep=yes|no", _NOT_BUILT, only="sbatch"),
    refused("--nice[=N]", _NOT_BUILT),
    refused("--time-min=LIMIT", _NOT_BUILT),
)

"""The rows that say when a new job may start and how it is to end. Within a job, srun does not read their variables."""

from packhorse.slurm.rows import works

OPTIONS = (
    works("-b,--begin=TIME", "Do not start before this time, such as 16:00, now+1hour or 2030-01-20T12:00."),
    works(
        "-d,--dependency=TYPE:ID,...",
        "after:ID[+MINUTES], afterany, afterok, afternotok, aftercorr or singleton. Joined by `?`, one is enough.",
        "srun:SLURM_DEPENDENCY",
    ),
    works(
        "--signal=[B:]SIGNAL[@SECONDS]",
        "Send this to the steps 60 or SECONDS before the time limit, and at preemption. B: means the batch shell.",
        "*_SIGNAL",
    ),
    works("--deadline=TIME", "Give the job up if it can no longer start in time to end by then."),
    works("-H,--hold", "Keep the job in the queue until `scontrol release`."),
    works("--kill-on-invalid-dep=yes|no", "Cancel the job if its dependency can never be met.", only="sbatch"),
    works("--nice[=N]", "Wait behind jobs with a lower value; 100 if none is given. One below 0 raises the priority."),
    works("--time-min=LIMIT", "Cut the time limit down to no less than this, if that lets the job start."),
)

"""The rows of `srun`."""

from packhorse.slurm.options import Command
from packhorse.slurm.rows import advisory, refused, works
from packhorse.slurm.tables import common, job, layout, timing

_NO_COPIES = "The program is not copied to the nodes."
_ONE_LINK = "srun speaks only to the head."

_OWN = (
    works("--epilog=SCRIPT", "Run this here after the tasks, instead of SrunEpilog. `none` runs nothing.", "*_EPILOG"),
    works("-e,--error=WHERE", "Where standard error goes, if not with the output.", "*_STDERRMODE SRUN_ERROR"),
    works(
        "--export=WHICH",
        "The variables to pass on: ALL, NONE, or a list of NAME and NAME=VALUE.",
        "*_EXPORT_ENV SRUN_EXPORT_ENV",
    ),
    works("-i,--input=WHERE", "Who reads srun's input: all, none or one rank. Or a file.", "*_STDINMODE SRUN_INPUT"),
    works("--jobid=ID", "Use the cores of this job."),
    works("SLURM_JOB_ID SLURM_JOBID", "The job whose cores to use, without --jobid."),
    works("-K,--kill-on-bad-exit[=0|1]", "Kill the other tasks when one fails.", "*_KILL_BAD_EXIT"),
    works("-l,--label", "Begin each line with its task's rank.", "*_LABELIO"),
    works("--open-mode=append|truncate", "Whether the output files are added to or overwritten.", "*_OPEN_MODE"),
    works(
        "-o,--output=WHERE",
        "Whose output to show: all, none or one rank. Or a file, such as out-%j-%t.txt.",
        "*_STDOUTMODE SRUN_OUTPUT",
    ),
    works("--prolog=SCRIPT", "Run this here before the tasks, instead of SrunProlog. `none` runs nothing.", "*_PROLOG"),
    works("--pty", "Give the first task a terminal."),
    works("--task-epilog=SCRIPT", "Run this after each task, before TaskEpilog.", "*_TASK_EPILOG"),
    works("--task-prolog=SCRIPT", "Run this before each task, after TaskProlog.", "*_TASK_PROLOG"),
    works("-u,--unbuffered", "Pass output on as it comes, instead of in whole lines.", "*_UNBUFFEREDIO"),
    works("-I,--immediate[=SECONDS]", "Give up if the cores cannot be had within a second, or so many.", "*_IMMEDIATE"),
    works("SLURM_EXIT_IMMEDIATE", "The exit status when --immediate gives up."),
    works("-E,--preserve-env", "Pass on SLURM_NTASKS and SLURM_NNODES as they are, and not the step's."),
    works("-r,--relative=N", "Within a job, begin at its node of this number, counted from 0."),
    works("-W,--wait=SECONDS", "Kill the other tasks this long after the first has ended, unless it is 0.", "*_WAIT"),
    works("--external-launcher", "The same as --overlap."),
    advisory("-X,--disable-status", "Ctrl-C is handled in one way.", "*_DISABLE_STATUS"),
    advisory("--quit-on-interrupt", "Ctrl-C is handled in one way."),
    refused("--ignore-signals=SIGNAL,...", "Start srun with them ignored instead."),
    advisory("--bcast-exclude=PATH,...", _NO_COPIES, "*_BCAST_EXCLUDE"),
    advisory("--compress[=TYPE]", _NO_COPIES, "*_COMPRESS"),
    advisory("--send-libs[=yes|no]", _NO_COPIES, "*_SEND_LIBS"),
    advisory("--msg-timeout=SECONDS", _ONE_LINK),
    advisory("-T,--threads=N", _ONE_LINK, "*_THREADS"),
    advisory("--treewidth=N", _ONE_LINK),
    advisory("--slurmd-debug=LEVEL", "A node's log stays on the node.", "SLURMD_DEBUG"),
    advisory("SLURM_SRUN_REDUCE_TASK_EXIT_MSG", "Each task that fails is reported."),
    advisory("SLURM_TEST_EXEC", "The node looks for the program."),
    refused("--async", "A step ends with its srun. Put srun in the background instead."),
    refused("--parsable", "It goes with --async."),
    refused("--bcast[=PATH]", _NO_COPIES, "*_BCAST"),
    refused("--het-group,--pack-group=N", "A job has one shape. Submit a job for each."),
    refused("-Z,--no-allocate", "`clusrun` runs a command on nodes without an allocation."),
    refused("--wait-for-children", "What a task leaves behind is ended with it."),
)
_OF_A_STEP = (*_OWN, *layout.OPTIONS, *common.JOB_OR_STEP)

COMMAND = Command(
    "srun",
    "COMMAND [ARGUMENT...]",
    "Run tasks on the cores of the job that this is part of, or else of a new one.",
    (*_OF_A_STEP, *job.OPTIONS, *timing.OPTIONS),
    submits=True,
    prefix="SLURM",
)


def step_variables() -> set[str]:
    """The variables that srun reads within a job."""
    return {name for row in _OF_A_STEP for name in COMMAND.variables_of(row)}.difference(layout.SET_BY_THE_JOB)

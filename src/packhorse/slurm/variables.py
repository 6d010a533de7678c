"""The input variables of Slurm's commands. Each table maps a variable to the long name of the option that it sets.

A later variable beats an earlier one. One that maps to None stands for no option, and is noted as having no effect.
"""

import os

from packhorse.slurm.forwarding import CHOICE_VARIABLE
from packhorse.slurm.options import Failure

Table = dict[str, str | None]


def _named(prefix: str, options: str) -> Table:
    return {f"{prefix}_{name.upper().replace('-', '_')}": name for name in options.split()}


def _of_job(prefix: str) -> Table:
    """The variables that describe a new job."""
    plain = "account clusters constraint core-spec delay-boot exclusive mem-per-cpu partition power qos reservation"
    return {
        "SLURM_CONF": None,
        "SLURM_CLUSTERS": "clusters",
        **_named(prefix, f"{plain} spread-job thread-spec use-min-nodes wckey"),
        f"{prefix}_BURST_BUFFER": "bb",
        f"{prefix}_MEM_PER_NODE": "mem",
        f"{prefix}_REQ_SWITCH": "switches",
        f"{prefix}_WAIT4SWITCH": "switches",
    }


def _of_job_or_step(prefix: str) -> Table:
    plain = "acctg-freq cpus-per-gpu gpu-bind gpu-freq gpus-per-socket gpus-per-task gres gres-flags hint mem-bind"
    return {
        "SLURM_DEBUG_FLAGS": None,
        "SLURM_HINT": "hint",
        **_named(prefix, f"{plain} mem-per-gpu network no-kill overcommit profile signal threads-per-core"),
        f"{prefix}_DEBUG": "verbose",
        f"{prefix}_TIMELIMIT": "time",
        CHOICE_VARIABLE: "x11",
    }


SBATCH: Table = {
    **_of_job("SBATCH"),
    **_of_job_or_step("SBATCH"),
    **_named("SBATCH", "batch container distribution error export get-user-env gpus gpus-per-node ignore-pbs input"),
    **_named("SBATCH", "job-name no-requeue open-mode output requeue wait wait-all-nodes"),
    "SBATCH_ARRAY_INX": "array",
    "SLURM_STEP_KILLED_MSG_NODE_ID": None,
}
SALLOC: Table = {
    **_of_job("SALLOC"),
    **_of_job_or_step("SALLOC"),
    **_named("SALLOC", "bell container gpus gpus-per-node immediate no-bell wait-all-nodes"),
    "SALLOC_KILL_CMD": "kill-command",
    "SLURM_EXIT_IMMEDIATE": None,
}

SRUN: Table = {
    **_of_job_or_step("SLURM"),
    **_named("SLURM", "bcast bcast-exclude compress cpu-bind disable-status distribution epilog exact immediate"),
    **_named("SLURM", "ntasks-per-core ntasks-per-gpu ntasks-per-socket open-mode overlap prolog resv-ports"),
    **_named("SLURM", "send-libs task-epilog task-prolog threads wait"),
    "SLURM_CPU_FREQ_REQ": "cpu-freq",
    "SLURM_EXPORT_ENV": "export",
    "SLURM_KILL_BAD_EXIT": "kill-on-bad-exit",
    "SLURM_LABELIO": "label",
    "SLURM_MPI_TYPE": "mpi",
    "SLURM_REMOTE_CWD": "chdir",
    "SLURM_SRUN_MULTI": "multi-prog",
    "SLURM_STDERRMODE": "error",
    "SLURM_STDINMODE": "input",
    "SLURM_STDOUTMODE": "output",
    "SLURM_UNBUFFEREDIO": "unbuffered",
    "SLURM_WORKING_DIR": "chdir",
    "SLURMD_DEBUG": "slurmd-debug",
    "SRUN_CONTAINER": "container",
    "SRUN_CPUS_PER_TASK": "cpus-per-task",
    "SRUN_EXPORT_ENV": "export",
    **dict.fromkeys(("PMI_FANOUT", "PMI_FANOUT_OFF_HOST", "PMI_TIME", "SLURM_PMI_KVS_NO_DUP_KEYS")),
    **dict.fromkeys(("SLURM_DIST_PLANESIZE", "SLURM_EXIT_IMMEDIATE", "SLURM_SRUN_REDUCE_TASK_EXIT_MSG")),
    **dict.fromkeys(("SLURM_STEP_KILLED_MSG_NODE_ID", "SLURM_TEST_EXEC")),
}
"""What srun reads wherever it runs. A job sets those of the next three tables for itself."""
TASKS: Table = {"SLURM_NPROCS": "ntasks", **_named("SLURM", "ntasks ntasks-per-node")}
NODES: Table = {"SLURM_NNODES": "nodes", "SLURM_JOB_NUM_NODES": "nodes"}
GPUS = _named("SLURM", "gpus gpus-per-node")
SRUN_IN_JOB: Table = {**SRUN, "SLURM_STEP_GRES": "gres"}
SRUN_ALONE: Table = {**_of_job("SLURM"), **SRUN, **TASKS, **NODES, **GPUS, **_named("SLURM", "dependency job-name")}

SCANCEL: Table = {
    **_named("SCANCEL", "account batch ctld full hurry interactive name partition qos state user verbose wckey"),
    "SLURM_CLUSTERS": "clusters",
}
_OF_LISTING: Table = {"SLURM_CLUSTERS": "clusters", "SLURM_TIME_FORMAT": None}
SQUEUE: Table = {
    **_OF_LISTING,
    **_named("SQUEUE", "account all array federation format licenses local partition priority qos sibling sort states"),
    "SQUEUE_FORMAT2": "Format",
    "SQUEUE_NAMES": "name",
    "SQUEUE_USERS": "user",
}
SINFO: Table = {**_OF_LISTING, **_named("SINFO", "all federation format local partition sort")}
SCONTROL: Table = {**_OF_LISTING, **_named("SCONTROL", "all federation future local sibling")}


def apply_umask() -> None:
    """Make SLURM_UMASK this command's own umask, which its job or step then inherits."""
    if text := os.environ.get("SLURM_UMASK"):
        if text.strip("01234567") or int(text, 8) > 0o777:
            raise Failure(f'Invalid SLURM_UMASK "{text}": expected an octal number such as 0022')
        os.umask(int(text, 8))

"""The fields of `squeue -o` and `-O`. One for something that no job here can have prints what Slurm's then does."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, NamedTuple

from packhorse.model import hostlists
from packhorse.model.spec.specs import show_command
from packhorse.model.templates.template import DEFAULT as DEFAULT_TEMPLATE
from packhorse.slurm import dependencies, jobs, tool
from packhorse.slurm.columns import Field, constant
from packhorse.slurm.jobs import Job
from packhorse.slurm.units import show_duration, show_megabytes, show_moment

if TYPE_CHECKING:
    from packhorse.model.api.summaries import RunningStep

_NULL = "(null)"


class Step(NamedTuple):
    job: Job
    info: "RunningStep"


def _reason_or_nodes(job: Job) -> str:
    if awaited := job.awaited_resources:
        return f"({job.reason}:{','.join(awaited)})"
    return f"({job.reason})" if job.state in ("PENDING", "FAILED", *jobs.END_REASONS) else job.node_list


def _start(job: Job) -> datetime | None:
    return job.expected.time if job.expected else job.start


def _eligible(job: Job) -> str:
    return show_moment(max(filter(None, (job.info.submit_time, job.spec.hold_until)), default=None))


def _pending_seconds(job: Job) -> int:
    until = job.info.start_time or job.info.end_time or datetime.now(UTC)
    return int((until - (job.info.submit_time or until)).total_seconds())


def _priority(job: Job) -> int:
    return 0 if job.info.hold else job.spec.priority


def _memory(job: Job) -> int:
    return job.spec.node_memory or job.spec.process_memory


def _label(name: str, job: Job) -> str:
    return job.spec.custom_properties.get(name) or _NULL


MEMORY_IN_MEGABYTES = Field("m", "MinMemory", "MIN_MEMORY", lambda job: f"{_memory(job)}M")
FIELDS = (
    Field("i", "JobArrayID", "JOBID", lambda job: job.shown_id),
    Field("A", "JobID", "JOBID", lambda job: job.info.id),
    Field("F", "ArrayJobID", "ARRAY_JOB_ID", lambda job: job.array_id),
    Field("K", "ArrayTaskID", "ARRAY_TASK_ID", lambda job: job.shown_indices),
    Field("j", "Name", "NAME", lambda job: job.spec.name or _NULL),
    Field("u", "UserName", "USER", lambda job: job.info.run_as),
    Field("U", "UserID", "UID", lambda job: job.user_id),
    Field("g", "GroupName", "GROUP", lambda job: jobs.group(job)[0]),
    Field("G", "GroupID", "GROUP", lambda job: jobs.group(job)[1]),
    Field("a", "Account", "ACCOUNT", lambda job: job.spec.project or _NULL),
    Field("k", "Comment", "COMMENT", lambda job: job.spec.comment or _NULL),
    Field("w", "WCKey", "WCKEY", lambda job: _label("wckey", job)),
    Field("P", "Partition", "PARTITION", lambda job: ",".join(job.partitions)),
    Field("t", "StateCompact", "ST", lambda job: jobs.STATES[job.state]),
    Field("T", "State", "STATE", lambda job: job.state),
    Field("r", "Reason", "REASON", lambda job: job.reason),
    Field("R", "ReasonList", "NODELIST(REASON)", _reason_or_nodes),
    Field("N", "NodeList", "NODELIST", lambda job: job.node_list),
    Field("Y", "SchedNodes", "SCHEDNODES", lambda job: hostlists.fold(job.expected.nodes) if job.expected else _NULL),
    Field("B", "BatchHost", "EXEC_HOST", lambda job: next(iter(job.nodes), "n/a")),
    Field("D", "NumNodes", "NODES", lambda job: job.node_count),
    Field("C", "NumCPUs", "CPUS", lambda job: job.cores),
    Field("c", "MinCpus", "MIN_CPUS", lambda job: job.layout.cores_per_task * (job.layout.tasks_per_node or 1)),
    Field("m", "MinMemory", "MIN_MEMORY", lambda job: show_megabytes(_memory(job))),
    Field("M", "TimeUsed", "TIME", lambda job: show_duration(job.seconds)),
    Field("l", "TimeLimit", "TIME_LIMIT", lambda job: show_duration(job.spec.runtime)),
    Field("L", "TimeLeft", "TIME_LEFT", lambda job: show_duration(job.spec.runtime and job.spec.runtime - job.seconds)),
    Field("V", "SubmitTime", "SUBMIT_TIME", lambda job: show_moment(job.info.submit_time)),
    Field("S", "StartTime", "START_TIME", lambda job: show_moment(_start(job))),
    Field("e", "EndTime", "END_TIME", lambda job: show_moment(job.end)),
    Field("E", "Dependency", "DEPENDENCY", lambda job: dependencies.show(job.info) or _NULL),
    Field("f", "Feature", "FEATURES", lambda job: job.spec.constraint or _NULL),
    Field("n", "ReqNodes", "REQ_NODES", lambda job: hostlists.fold(job.spec.requested_nodes)),
    Field("x", "ExcNodes", "EXC_NODES", lambda job: hostlists.fold(job.spec.excluded_nodes)),
    Field("v", "Reservation", "RESERVATION", lambda job: job.spec.reservation or _NULL),
    Field("Q", "PriorityLong", "PRIORITY", _priority),
    Field("p", "Priority", "PRIORITY", lambda job: f"{_priority(job) / 4000:.14f}"),
    Field("y", "Nice", "NICE", lambda job: job.spec.nice),
    Field("q", "QOS", "QOS", lambda job: _NULL if job.spec.template == DEFAULT_TEMPLATE else job.spec.template),
    Field("b", "tres-per-node", "TRES_PER_NODE", lambda job: job.gres or "N/A", aliases=("Gres",)),
    Field("W", "Licenses", "LICENSES", lambda job: ",".join(job.spec.licenses) or _NULL),
    Field(
        "h", "OverSubscribe", "OVER_SUBSCRIBE", lambda job: "NO" if job.spec.exclusive else "OK", aliases=("Shared",)
    ),
    Field("o", "Command", "COMMAND", lambda job: show_command(job.task.command) or _NULL),
    Field("Z", "WorkDir", "WORK_DIR", lambda job: job.task.workdir or _NULL),
    Field("", "BatchFlag", "BATCH_FLAG", lambda job: int(not job.task.allocation_only)),
    Field("", "Cluster", "CLUSTER", lambda job: tool.cluster_name(job.client)),
    Field("", "cpus-per-task", "CPUS_PER_TASK", lambda job: job.layout.cores_per_task, aliases=("CPUsPerTask",)),
    Field("", "Deadline", "DEADLINE", lambda job: show_moment(job.spec.deadline)),
    Field("", "EligibleTime", "ELIGIBLE_TIME", _eligible),
    Field("", "AccrueTime", "ACCRUE_TIME", _eligible),
    Field("", "Exclusive", "EXCLUSIVE", lambda job: "NODE" if job.spec.exclusive else "NO"),
    Field("", "exit_code", "EXIT_CODE", lambda job: job.info.exit_status),
    Field("", "MaxCPUs", "MAX_CPUS", lambda job: job.layout.most_cores if job.layout.most_nodes else 0),
    Field("", "MaxNodes", "MAX_NODES", lambda job: job.layout.most_nodes or job.layout.nodes or 0),
    Field("", "MCSLabel", "MCSLABEL", lambda job: _label("mcs-label", job)),
    Field("", "MinTime", "TIME_MIN", lambda job: show_duration(job.spec.min_runtime or 0)),
    Field("", "NTPerNode", "NTASKS_PER_NODE", lambda job: job.layout.tasks_per_node or 0),
    Field("", "NumTasks", "TASKS", lambda job: job.layout.tasks),
    Field("", "PendingTime", "PENDING_TIME", _pending_seconds),
    Field("", "Requeue", "REQUEUE", lambda job: int(job.task.is_rerunnable)),
    Field("", "RestartCnt", "RESTART_COUNT", lambda job: job.info.restarts),
    Field("", "StdErr", "STDERR", lambda job: job.stream(job.task.stderr) or _NULL),
    Field("", "StdIn", "STDIN", lambda job: job.stream(job.task.stdin) or "/dev/null"),
    Field("", "StdOut", "STDOUT", lambda job: job.stream(job.task.stdout) or _NULL),
    Field("", "tres-alloc", "TRES_ALLOC", jobs.tres, aliases=("Tres",)),
    constant("d", "MinTmpDisk", "MIN_TMP_DISK", 0),
    constant("H", "Sockets", "SOCKETS_PER_NODE", "*"),
    constant("I", "Cores", "CORES_PER_SOCKET", "*"),
    constant("J", "Threads", "THREADS_PER_CORE", "*"),
    constant("z", "SCT", "S:C:T", "*:*:*"),
    constant("O", "Contiguous", "CONTIGUOUS", 0),
    constant("X", "CoreSpec", "CORE_SPEC", "N/A"),
    constant("", "CronJob", "CRON_JOB", "No"),
    constant("", "DelayBoot", "DELAY_BOOT", "0:00"),
    *(
        constant("", name, header, value)
        for value, fields in (
            (0, "BoardsPerNode:BOARDS_PER_NODE NTPerBoard:NTASKS_PER_BOARD SPerBoard:SOCKETS_PER_BOARD Reboot:REBOOT"),
            (0, "ReqSwitch:REQ_SWITCH Wait4Switch:WAIT4SWITCH SegmentSize:SEGMENT_SIZE"),
            (_NULL, "admin_comment:ADMIN_COMMENT system_comment:SYSTEM_COMMENT Network:NETWORK Prefer:PREFER"),
            (_NULL, "BurstBuffer:BURST_BUFFER BurstBufferState:BURST_BUFFER_STATE ClusterFeature:CLUSTER_FEATURES"),
            (_NULL, "Container:CONTAINER ContainerID:CONTAINERID"),
            ("N/A", "HetJobID:HET_JOB_ID HetJobIDSet:HET_JOB_ID_SET HetJobOffset:HET_JOB_OFFSET"),
            ("N/A", "ResizeTime:RESIZE_TIME tres-freq:TRES_FREQ"),
            ("NA", "Origin:ORIGIN OriginRaw:ORIGIN_RAW SiblingsActive:ACTIVE_SIBLINGS SiblingsViable:VIABLE_SIBLINGS"),
            ("NA", "SiblingsActiveRaw:ACTIVE_SIBLINGS_RAW SiblingsViableRaw:VIABLE_SIBLINGS_RAW"),
            ("NotSet", "Profile:PROFILE"),
        )
        for name, _, header in (each.partition(":") for each in fields.split())
    ),
)
STEP_FIELDS = (
    Field("i", "StepID", "STEPID", lambda step: f"{step.job.shown_id}.{step.info.id}"),
    Field("j", "StepName", "NAME", lambda step: step.info.name),
    Field("A", "NumTasks", "TASKS", lambda step: step.info.tasks),
    Field("N", "Nodes", "NODELIST", lambda step: hostlists.fold(step.info.nodes)),
    Field("P", "Partition", "PARTITION", lambda step: ",".join(step.job.partitions)),
    Field("u", "UserName", "USER", lambda step: step.job.info.run_as),
    Field("U", "UserID", "UID", lambda step: step.job.user_id),
    Field("S", "StartTime", "START_TIME", lambda step: show_moment(step.info.start_time)),
    Field(
        "M", "TimeUsed", "TIME", lambda step: show_duration((datetime.now(UTC) - step.info.start_time).total_seconds())
    ),
    Field("l", "TimeLimit", "TIME_LIMIT", lambda step: show_duration(step.info.runtime)),
    Field("", "JobID", "JOBID", lambda step: step.job.info.id),
    Field("", "ArrayJobID", "ARRAY_JOB_ID", lambda step: step.job.array_id),
    Field("", "ArrayTaskID", "ARRAY_TASK_ID", lambda step: step.job.shown_indices),
    Field("", "Cluster", "CLUSTER", lambda step: tool.cluster_name(step.job.client)),
    Field("", "StepState", "STATE", lambda step: step.job.state),
)

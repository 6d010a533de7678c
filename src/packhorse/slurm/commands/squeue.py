"""`squeue`: lists jobs."""

import time

from packhorse.client.calls import Client
from packhorse.model import hostlists
from packhorse.model.api import JobInfo
from packhorse.model.spec.specs import show_command
from packhorse.model.templates.template import DEFAULT as DEFAULT_TEMPLATE
from packhorse.slurm import columns, dependencies, ids, jobs, tool
from packhorse.slurm.columns import Field
from packhorse.slurm.jobs import Job
from packhorse.slurm.options import Arguments, Failure
from packhorse.slurm.tables.squeue import COMMAND
from packhorse.slurm.units import show_duration, show_megabytes, show_moment

_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_NULL = "(null)"


def _reason_or_nodes(job: Job) -> str:
    return f"({job.reason})" if job.state in ("PENDING", "FAILED", *jobs.END_REASONS) else job.node_list


FIELDS = (
    Field("i", "JobArrayID", "JOBID", lambda job: job.shown_id),
    Field("A", "JobID", "JOBID", lambda job: job.info.id),
    Field("F", "ArrayJobID", "ARRAY_JOB_ID", lambda job: job.array_id),
    Field("K", "ArrayTaskID", "ARRAY_TASK_ID", lambda job: job.shown_indices),
    Field("j", "Name", "NAME", lambda job: job.spec.name or _NULL),
    Field("u", "UserName", "USER", lambda job: job.info.run_as),
    Field("U", "UserID", "UID", lambda job: job.user_id),
    Field("a", "Account", "ACCOUNT", lambda job: job.spec.project or _NULL),
    Field("k", "Comment", "COMMENT", lambda job: job.spec.comment or _NULL),
    Field("P", "Partition", "PARTITION", lambda job: ",".join(job.partitions)),
    Field("t", "StateCompact", "ST", lambda job: jobs.STATES[job.state]),
    Field("T", "State", "STATE", lambda job: job.state),
    Field("r", "Reason", "REASON", lambda job: job.reason),
    Field("R", "ReasonList", "NODELIST(REASON)", _reason_or_nodes),
    Field("N", "NodeList", "NODELIST", lambda job: job.node_list),
    Field("B", "BatchHost", "EXEC_HOST", lambda job: next(iter(job.nodes), "n/a")),
    Field("D", "NumNodes", "NODES", lambda job: job.node_count),
    Field("C", "NumCPUs", "CPUS", lambda job: job.cores),
    Field("c", "MinCpus", "MIN_CPUS", lambda job: job.layout.cores_per_task * (job.layout.tasks_per_node or 1)),
    Field("m", "MinMemory", "MIN_MEMORY", lambda job: show_megabytes(job.spec.node_memory or job.spec.process_memory)),
    Field("M", "TimeUsed", "TIME", lambda job: show_duration(job.seconds)),
    Field("l", "TimeLimit", "TIME_LIMIT", lambda job: show_duration(job.spec.runtime)),
    Field("L", "TimeLeft", "TIME_LEFT", lambda job: show_duration(job.spec.runtime and job.spec.runtime - job.seconds)),
    Field("V", "SubmitTime", "SUBMIT_TIME", lambda job: show_moment(job.info.submit_time)),
    Field("S", "StartTime", "START_TIME", lambda job: show_moment(job.start)),
    Field("e", "EndTime", "END_TIME", lambda job: show_moment(job.end)),
    Field("E", "Dependency", "DEPENDENCY", lambda job: dependencies.show(job.info) or _NULL),
    Field("f", "Feature", "FEATURES", lambda job: job.spec.constraint or _NULL),
    Field("n", "ReqNodes", "REQ_NODES", lambda job: hostlists.fold(job.spec.requested_nodes)),
    Field("x", "ExcNodes", "EXC_NODES", lambda job: hostlists.fold(job.spec.excluded_nodes)),
    Field("v", "Reservation", "RESERVATION", lambda job: job.spec.reservation or _NULL),
    Field("Q", "PriorityLong", "PRIORITY", lambda job: job.spec.priority),
    Field("p", "Priority", "PRIORITY", lambda job: f"{job.spec.priority / 4000:.14f}"),
    Field("q", "QOS", "QOS", lambda job: _NULL if job.spec.template == DEFAULT_TEMPLATE else job.spec.template),
    Field("b", "tres-per-node", "TRES_PER_NODE", lambda job: job.gres or "N/A"),
    Field("W", "Licenses", "LICENSES", lambda job: ",".join(job.spec.licenses) or _NULL),
    Field("o", "Command", "COMMAND", lambda job: show_command(job.task.command) or _NULL),
    Field("Z", "WorkDir", "WORK_DIR", lambda job: job.task.workdir or _NULL),
    Field("", "NumTasks", "TASKS", lambda job: job.layout.tasks),
    Field("", "cpus-per-task", "CPUS_PER_TASK", lambda job: job.layout.cores_per_task),
    Field("", "RestartCnt", "RESTART_COUNT", lambda job: job.info.restarts),
    Field("", "exit_code", "EXIT_CODE", lambda job: job.info.exit_status),
)


def main(words: list[str]) -> int:
    typed, usual = COMMAND.typed(words), COMMAND.from_variables()
    if "long" in typed.values:  # It chooses the columns too.
        usual.values = {name: value for name, value in usual.values.items() if name.lower() != "format"}
    arguments = COMMAND.checked(typed.over(usual))
    tool.show_ignored("squeue", arguments)
    values = arguments.values
    if arguments.operands and "jobs" not in values:  # The value of -j is optional, so `-j 7` leaves an operand.
        raise COMMAND.misuse(f"Unrecognized option: {arguments.operands[0]}")
    layout = columns.chosen(arguments, FIELDS, _LONG if "long" in values else _DEFAULT)
    states = jobs.parse_states(values["states"]) if "states" in values else jobs.LIVE_STATES
    client = tool.connect(arguments)
    rows = jobs.matching((Job(info, client) for info in _fetch(client, arguments, states)), arguments, states)
    if "array" in values:
        rows = [Job(each, client) for job in rows for each in ids.unfolded(job.info)]
    else:
        rows = fold_arrays(rows)
    columns.sort(rows, values.get("sort", "P,t,-Q"), FIELDS)
    if "long" in values and "noheader" not in values:
        print(time.ctime())
    for line in columns.render(layout, rows, header="noheader" not in values):
        print(line)
    return 0


def fold_arrays(rows: list[Job]) -> list[Job]:
    """The elements of an array that wait for the same reason become one row."""
    folded: dict[object, Job] = {}
    for job in rows:
        first = folded.setdefault((job.array_id, job.reason) if job.pending and job.indices else job.info.id, job)
        if first is not job:
            first.indices += job.indices
    return list(folded.values())


def _fetch(client: Client, arguments: Arguments, states: frozenset[str]) -> list[JobInfo]:
    names = ids.split(",".join([arguments.values.get("jobs", ""), *arguments.operands]))
    if not names:
        return jobs.fetch(client, arguments, states)
    found = {job.id: job for job in ids.distinct(job for name in names for job in ids.find(client, name))}
    if not found and len(names) == 1:
        raise Failure("slurm_load_jobs error: Invalid job id specified", bare=True)
    me = client.identity().user if "me" in arguments.values else None
    return [job for _, job in sorted(found.items()) if me in (None, job.owner)]

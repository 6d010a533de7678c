"""A job as Slurm would describe it, and the choice of jobs by the filters of `squeue` and `scancel`."""

import grp
import os
import pwd
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING

from packhorse.client.calls import Client
from packhorse.model import api, hostlists
from packhorse.model.api import JobInfo
from packhorse.model.claims import show_amount
from packhorse.model.errors import NotAllowed, NotFound
from packhorse.model.reasons import OUT_OF_MEMORY_STATUS, Cap, EndCause, PendingCode
from packhorse.model.spec import grammar
from packhorse.model.spec.specs import TaskSpec
from packhorse.model.spec.states import Hold, JobState
from packhorse.model.spec.syntaxes import syntax_of
from packhorse.model.spec.values import BUILT_IN_GROUPS, Layout
from packhorse.slurm import ids, units
from packhorse.slurm.dependencies import UNFINISHED
from packhorse.slurm.nodes import expand
from packhorse.slurm.options import Arguments, Failure

if TYPE_CHECKING:
    from packhorse.model.api.summaries import ExpectedStart

DEFAULT_PARTITION = BUILT_IN_GROUPS[0]
MIN_JOB_AGE = 300
"""The seconds for which an ended job is still listed."""
STATES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "SUSPENDED": "S",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "OUT_OF_MEMORY": "OOM",
    "NODE_FAIL": "NF",
    "PREEMPTED": "PR",
    "DEADLINE": "DL",
}
LIVE_STATES = frozenset({"PENDING", "RUNNING", "SUSPENDED", "COMPLETING"})

_STATE_NAMES = {
    JobState.RUNNING: "RUNNING",
    JobState.FINISHING: "COMPLETING",
    JobState.CANCELING: "COMPLETING",
    JobState.FINISHED: "COMPLETED",
    JobState.FAILED: "FAILED",
    JobState.CANCELED: "CANCELLED",
}
_ENDS = {
    EndCause.TIME_LIMIT: "TIMEOUT",
    EndCause.DEADLINE: "DEADLINE",
    EndCause.OUT_OF_MEMORY: "OUT_OF_MEMORY",
    EndCause.PREEMPTION: "PREEMPTED",
    EndCause.NODE_FAILURE: "NODE_FAIL",
    EndCause.NODE_WITHDRAWN: "NODE_FAIL",
}
END_REASONS = {"TIMEOUT": "TimeLimit", "DEADLINE": "DeadLine", "OUT_OF_MEMORY": "OutOfMemory", "NODE_FAIL": "NodeDown"}
# A filter may name these, though no job is ever in one.
_OTHER_STATES = (
    "CONFIGURING CF BOOT_FAIL BF RESIZING RS RESV_DEL_HOLD RD REQUEUED RQ REQUEUE_FED RF REQUEUE_HOLD RH REVOKED RV "
    "SIGNALING SI SPECIAL_EXIT SE STAGE_OUT SO STOPPED ST"
)
_REASONS = {
    PendingCode.DEPENDENCY: "Dependency",
    PendingCode.BEGIN_TIME: "BeginTime",
    PendingCode.ARRAY_LIMIT: "JobArrayTaskLimit",
    PendingCode.RESERVATION: "Reservation",
    PendingCode.LICENSES: "Licenses",
}
"""Any other wait is one for Resources."""
_QUOTA_REASONS = {
    Cap.CORES: "AssocGrpCpuLimit",
    Cap.GPUS: "AssocGrpGRES",
    Cap.MEMORY: "AssocGrpMemLimit",
    Cap.JOBS: "AssocMaxJobsLimit",
    Cap.CORE_HOURS: "AssocGrpCPUMinutesLimit",
}


def state_name(state: JobState, cause: EndCause | None, exit_status: int = 0, *, suspended: bool = False) -> str:
    """Slurm's state for a job. This is the only place that names one."""
    if state in (JobState.FAILED, JobState.CANCELED) and cause in _ENDS:
        return _ENDS[cause]
    if state is JobState.FAILED and exit_status == OUT_OF_MEMORY_STATUS:  # One of several runs was killed.
        return "OUT_OF_MEMORY"
    return "SUSPENDED" if suspended else _STATE_NAMES.get(state, "PENDING")


class Job:
    def __init__(self, info: JobInfo, client: Client) -> None:
        self.info, self.spec, self.client = info, info.spec, client
        own = [range(info.element.index, info.element.index + 1)] if info.element else []
        self.indices = [each.indices for each in info.ranges] or own
        self.state = state_name(info.state, info.end_cause, info.exit_status, suspended=info.suspended)
        self.pending = self.state == "PENDING"
        self.partitions = self.spec.node_groups or (DEFAULT_PARTITION,)
        self.nodes = info.used_nodes if info.state.ended else info.allocation
        asked = self.spec.layout.cores if self.spec.layout else self.spec.resources and self.spec.resources.min
        self.cores = sum(self.nodes.values()) or asked or 1
        self.layout = self.spec.layout or Layout(tasks=self.cores)
        self.node_count = len(self.nodes) or self.layout.nodes or 1
        self.array_id = info.element.array_id if info.element else info.id
        self.planned_as: int | None = info.id
        """The id under which the head estimates its start."""
        self.start = self.spec.hold_until if self.pending else info.running_since or info.start_time

    @property
    def is_folded(self) -> bool:
        """Whether it stands for several elements that have never run."""
        return sum(map(len, self.indices)) > 1

    @property
    def shown_indices(self) -> str:
        if self.info.element is None:
            return "N/A"
        limit = self.info.element.limit if self.is_folded else None
        return ids.show_indices(self.indices) + (f"%{limit}" if limit else "")

    @property
    def shown_id(self) -> str:
        return f"{self.array_id}_[{self.shown_indices}]" if self.is_folded else ids.show(self.info)

    @property
    def node_list(self) -> str:
        return hostlists.fold(self.nodes)

    @property
    def end(self) -> datetime | None:
        """When it ended, or will at the latest."""
        if self.info.end_time or self.pending or not (self.start and self.spec.runtime):
            return self.info.end_time
        return self.start + timedelta(seconds=min(self.spec.runtime, 1e10) + self.suspended_seconds)

    @property
    def suspended_seconds(self) -> float:
        if (suspension := self.info.suspension) is None:
            return 0
        return suspension.seconds + (time.time() - suspension.since if suspension.since else 0)

    @property
    def seconds(self) -> int:
        if self.pending or self.start is None:
            return 0
        return int(((self.info.end_time or datetime.now(UTC)) - self.start).total_seconds() - self.suspended_seconds)

    @property
    def reason(self) -> str:
        """One word, since programs split lines on spaces. `packhorse why` has the whole story."""
        info = self.info
        if not self.pending:
            if info.end_cause is EndCause.DEPENDENCY:
                return "DependencyNeverSatisfied"
            failure = "NonZeroExitCode" if info.exit_status else "JobLaunchFailure"
            return failure if self.state == "FAILED" else END_REASONS.get(self.state, "None")
        if info.hold is Hold.OPERATOR:
            return "JobHeldAdmin"
        if info.hold or info.state is JobState.CONFIGURING:
            return "JobHeldUser"
        if info.pending is None:
            return "None"
        if any(parent.hopeless for parent in info.pending.parents):
            return "DependencyNeverSatisfied"
        if info.pending.code is PendingCode.QUOTA:
            return _QUOTA_REASONS[Cap(info.pending.shortages[0].name)]
        return _REASONS.get(info.pending.code, "Resources")

    @cached_property
    def task(self) -> TaskSpec:
        """The job's first task, or a blank one if it has none or the caller may not see it."""
        try:
            return self.client.task(self.info.id, 1).spec
        except (NotAllowed, NotFound):
            return TaskSpec("")

    @cached_property
    def expected(self) -> "ExpectedStart | None":
        return _expected_starts(self.client).get(self.planned_as) if self.pending and self.planned_as else None

    def stream(self, path: str) -> str | None:
        """The whole name of one of its task's files, as far as it is known yet."""
        known = {
            "SLURM_JOB_ID": str(self.info.id),
            "SLURM_ARRAY_JOB_ID": str(self.array_id),
            "SLURM_JOB_USER": self.info.run_as,
            "SLURM_JOB_NAME": self.spec.name,
            "SLURMD_NODENAME": next(iter(self.nodes), "%N"),
        }
        if self.indices and not self.is_folded:
            known["SLURM_ARRAY_TASK_ID"] = str(self.indices[0].start)
        return os.path.join(self.task.workdir, syntax_of(self.task).path(path, known)) if path else None

    @property
    def gres(self) -> str | None:
        """Of another user's job, only what it holds can be seen."""
        gpus = max(self.info.gpus.values(), default=0) or self.task.gpus
        asked = {"gpu": str(gpus)} if gpus else {}
        if share := self.spec.gpu_share:
            asked["shard"] = f"{share * _shards_per_gpu(self.client):.4g}"
        asked |= {name: show_amount(count) for name, count in self.spec.consumables.items()}
        return ",".join(f"gres:{name}:{count}" for name, count in asked.items()) or None

    @property
    def awaited_resources(self) -> list[str]:
        """The generic resources that it waits for."""
        pending = self.info.pending if self.pending and self.spec.has_claims else None
        if pending and pending.code is PendingCode.LICENSES:
            return [shortage.name for shortage in pending.shortages]
        if pending and (claim := pending.claim):
            return (["shard"] if claim.gpu_parts else []) + [name for name, _ in claim.counts]
        return []

    @cached_property
    def user_id(self) -> str:
        try:
            return str(pwd.getpwnam(self.info.run_as).pw_uid)
        except KeyError:
            return "N/A"


@cache
def _expected_starts(client: Client) -> dict[int, "ExpectedStart"]:
    return {each.job_id: each for each in client.expected_starts()}


def forget_estimates() -> None:
    _expected_starts.cache_clear()


def parse_states(text: str) -> frozenset[str]:
    names = {name.upper() for name in grammar.NAMES.parse(text)}
    if "ALL" in names:
        return frozenset(STATES)
    if unknown := names.difference(STATES, STATES.values(), _OTHER_STATES.split()):
        raise Failure(f"Invalid job state specified: {min(unknown)}. Valid job states include: {','.join(STATES)}")
    return frozenset(state for state, code in STATES.items() if {state, code} & names)


def fetch(client: Client, arguments: Arguments, states: frozenset[str]) -> list[JobInfo]:
    """Oldest first. The head applies the filters that it can, and `matching` must still be applied."""
    users, nodes = _users(arguments), _nodes(arguments)
    wanted = api.JobFilter(
        folded=True,
        state=UNFINISHED if states <= LIVE_STATES else [],
        ended_within=None if states <= LIVE_STATES else MIN_JOB_AGE,
        mine="me" in arguments.values and not users,
        node=next(iter(nodes)) if len(nodes) == 1 else None,
    )
    return list(client.jobs(wanted))[::-1]


def matching(jobs: Iterable[Job], arguments: Arguments, states: frozenset[str]) -> list[Job]:
    users, nodes = _users(arguments), _nodes(arguments)
    names, accounts, partitions, reservations = (
        set(filter(None, arguments.values.get(option, "").lower().split(",")))
        for option in ("name", "account", "partition", "reservation")
    )
    return [
        job
        for job in jobs
        if job.state in states
        and (not users or job.info.run_as in users)
        and (not nodes or nodes.intersection(job.nodes))
        and (not names or job.spec.name.lower() in names)
        and (not accounts or job.spec.project.lower() in accounts)
        and (not partitions or partitions.intersection(map(str.lower, job.partitions)))
        and (not reservations or job.spec.reservation.lower() in reservations)
    ]


def _users(arguments: Arguments) -> set[str]:
    return set(map(ids.user_name, grammar.NAMES.parse(arguments.values.get("user", ""))))


def _nodes(arguments: Arguments) -> set[str]:
    return set(expand(arguments.values.get("nodelist", "").lower()))


@lru_cache(maxsize=1)
def _shards_per_gpu(client: Client) -> int:
    return int(client.parameters()["GpuShards"])


def group(job: Job) -> tuple[str, object]:
    """The name and the id of the group that it runs in."""
    with suppress(KeyError):
        if chosen := job.spec.inheritance and job.spec.inheritance.group:
            return chosen, grp.getgrnam(chosen).gr_gid
        entry = grp.getgrgid(pwd.getpwnam(job.info.run_as).pw_gid)
        return entry.gr_name, entry.gr_gid
    return "N/A", "N/A"


def tres(job: Job) -> str:
    megabytes = job.spec.node_memory * job.node_count + job.spec.process_memory * job.cores
    counts = {
        "cpu": job.cores,
        "mem": megabytes and units.show_megabytes(megabytes),
        "node": job.node_count,
        "billing": job.cores,
        "gres/gpu": sum(job.info.gpus.values()) or job.task.gpus * job.node_count,
    }
    return ",".join(f"{name}={count}" for name, count in counts.items() if count)

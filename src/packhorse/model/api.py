"""The bodies and queries of /api/v1. The OpenAPI document is generated from these types."""

from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta, Struct

from packhorse.model.hooks import ScriptResult
from packhorse.model.specs import JobSpec, TaskSpec
from packhorse.model.states import Forwarding, JobState, NodeState, Role, TaskState, TokenKind
from packhorse.model.values import (
    MAX_LISTED,
    MAX_TASKS_PER_JOB,
    Count,
    Duration,
    Element,
    GroupName,
    Id,
    Index,
    Name,
    Names,
    NodeName,
    Positive,
    Seconds,
    Text,
    Variables,
)

PAGE_SIZE = 1000
_PageSize = Annotated[int, Meta(ge=1, le=PAGE_SIZE)]
_Cursor = Annotated[int, Meta(ge=0, le=2**53)]
_Limits = Annotated[dict[Name, Index], Meta(max_length=32)]
_Wait = Annotated[float, Meta(ge=0, le=300)]


class Request(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Array(Request, kw_only=True):
    """One copy of the job for each index, of which at most `limit` run at a time. The receipt names the first."""

    indices: Annotated[list[Count], Meta(min_length=1, max_length=MAX_LISTED)]
    limit: Positive | None = None


class NewJob(Request, kw_only=True):
    """A job to create. Unless `submit` is false it is also submitted.

    Its template's defaults replace those fields of `spec` that are at their own defaults, unless `stated` names them.
    """

    spec: JobSpec = JobSpec()
    stated: Annotated[tuple[Name, ...], Meta(max_length=100)] = ()
    tasks: Annotated[list[TaskSpec], Meta(max_length=MAX_TASKS_PER_JOB)] = []
    submit: bool = True
    array: Array | None = None
    run_as: Name = ""


class JobChange(Request, kw_only=True):
    """New values for some fields of JobSpec. Variables are merged, and null removes one."""

    spec: dict[str, Any] = {}
    exclude_nodes: list[Name] = []
    readmit_nodes: list[Name] = []
    run_as: Name = ""


class JobStop(Request, kw_only=True):
    """How to cancel or finish a job. `force` skips the grace period and Node Release; `graceful` lets runs end."""

    force: bool = False
    graceful: bool = False
    message: Name = ""


class TaskChange(Request, kw_only=True):
    """New values for some fields of TaskSpec. Variables are merged, and null removes one."""

    spec: dict[str, Any] = {}


class TaskAction(Request, kw_only=True):
    """Applies to the whole task, or to one sub-task. With `fail_running`, a run that a cancel cuts short is Failed."""

    subtask: Id | None = None
    force: bool = False
    message: Name = ""
    fail_running: bool = False


class ParameterChange(Request, kw_only=True):
    """Parameters by their names in `cluscfg`, with values as they are typed there."""

    values: dict[Name, Text]


class VariableChange(Request, kw_only=True):
    """Cluster-wide variables. Null unsets one."""

    values: Variables


class Purge(Request, kw_only=True):
    """Deletes the jobs that ended at least this many days ago; by default, TtlCompletedJobs."""

    days: Seconds | None = None


class NewToken(Request, kw_only=True):
    """A token for `user`, by default the caller, that lasts `seconds`, by default 90 days."""

    user: Name = ""
    seconds: Duration | None = None


class NewJoinToken(Request, kw_only=True):
    """A token that admits any number of nodes for `seconds`, by default an hour."""

    seconds: Duration | None = None


class TokenExpiry(Request, kw_only=True):
    """Makes a token expire after `seconds`, unless it would do so sooner."""

    seconds: Seconds = 0


class Join(Request, kw_only=True):
    name: NodeName
    version: Count


class NodeOutage(Request, kw_only=True):
    """With a reason, the node counts as Drained. `force` requeues its running work rather than waiting for it."""

    reason: Name = ""
    force: bool = False


class NodeChange(Request, kw_only=True):
    add_groups: list[GroupName] = []
    remove_groups: list[GroupName] = []
    remote: bool | None = None


class Reservation(Request, kw_only=True):
    """Nodes that are held for `users` from `start_time` to `end_time`.

    A job that names the reservation waits for it and keeps to its nodes. The users' other jobs may use them too,
    unless it is for `maintenance`.
    """

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+-]{0,63}\Z")]
    nodes: Annotated[tuple[Name, ...], Meta(min_length=1, max_length=MAX_LISTED)]
    start_time: Annotated[datetime, Meta(tz=True)]
    end_time: Annotated[datetime, Meta(tz=True)]
    users: Names = ()
    maintenance: bool = False


class RunFilter(Request, kw_only=True):
    """Latest first. With `at`, in seconds since 1970, only the runs that were under way then."""

    at: Seconds | None = None
    limit: _PageSize = 100


class NewStep(Request, kw_only=True):
    """Runs a shell line on another node of the run whose PACKHORSE_ATTEMPT is `attempt`, with these soft limits."""

    attempt: Name
    node: Name
    command: Text
    limits: _Limits = {}


class Program(Request, kw_only=True):
    """What each task of a launch runs. A stream without a file is attached to the client."""

    arguments: Annotated[list[Text], Meta(min_length=1)]
    env: Variables = {}
    workdir: Text = ""
    stdin: Text = ""
    stdout: Text = ""
    stderr: Text = ""
    append: bool = False
    umask: Annotated[int, Meta(ge=0, le=0o777)] = 0o022
    limits: _Limits = {}
    runtime: Duration | None = None
    terminal: bool = False
    """Gives the first task a pseudo-terminal."""
    x11: Forwarding | None = None
    """If not set, as the job says."""


class NewLaunch(Request, kw_only=True):
    """Sets cores of a job's one running task aside for copies of a program, as `srun` does.

    By default there is one copy on each node, which sees all of the task's GPUs there. With `overlap`, it shares cores
    and GPUs with other launches. If they leave too few, the receipt has a note and no `step_id`.
    """

    program: Program
    tasks: Positive | None = None
    cores_per_task: Positive | None = None
    nodes: Positive | None = None
    tasks_per_node: Positive | None = None
    gpus: Count = 0
    gpus_per_node: Count = 0
    only_nodes: Names = ()
    excluded_nodes: Names = ()
    overlap: bool = False


class LaunchStop(Request, kw_only=True):
    force: bool = False


class Presence(Request, kw_only=True):
    """Says that the client of a launch, or else of an AllocationOnly task, is still there."""

    launch: Count | None = None


class Release(Request, kw_only=True):
    """Ends an AllocationOnly task as if it had this status, in the form of wait(2)."""

    exit_status: Annotated[int, Meta(ge=0, le=0xFFFF)] = 0


class HookRuns(Request, kw_only=True):
    """Hooks that a client has run itself, for the job's history."""

    scripts: Annotated[list[ScriptResult], Meta(max_length=100)]


class StreamChoice(Request, kw_only=True):
    stderr: bool = False


class JobFilter(Request, kw_only=True):
    """Newest first. `name` may end in `*`, and `before` is the last id of the previous page.

    `node` asks for the jobs that hold cores there now, and `ended_within` leaves out those that ended more seconds ago.
    """

    state: list[JobState] = []
    owner: Name | None = None
    mine: bool = False
    name: Name | None = None
    project: Name | None = None
    days: Seconds | None = None
    ended_within: Seconds | None = None
    array: Id | None = None
    node: Name | None = None
    before: Id | None = None
    limit: _PageSize = PAGE_SIZE


class Wait(Request, kw_only=True):
    """Hold the reply until the job has ended, for at most this many seconds."""

    wait: _Wait = 0


class Page(Request, kw_only=True):
    """`after` is the last id of the previous page."""

    after: _Cursor = 0
    limit: _PageSize = PAGE_SIZE


class ResultFilter(Page, kw_only=True):
    """In the order of ending. `after` is the `sequence` of the last one seen."""

    state: list[TaskState] = []
    with_output: bool = False


class OutputQuery(Request, kw_only=True):
    """`stderr` picks the second stream of a task with `split_streams`. `peek` gives the last 4 KiB of a run.

    With `attempt`, the reply is empty unless that attempt is still running.
    """

    stderr: bool = False
    offset: _Cursor = 0
    peek: bool = False
    attempt: Name | None = None


class Receipt(Struct, omit_defaults=True):
    """What a change made. An id of 0 means none. `notes` are for the user to read."""

    job_id: int = 0
    task_id: int = 0
    step_id: str = ""
    notes: list[str] = []
    rejection: str = ""
    """Why the job failed validation. It keeps its id, and is Failed."""


class Problem(Struct):
    """The body of every error."""

    error: str


class Token(Struct):
    token: str


class TokenInfo(Struct):
    id: str
    kind: TokenKind
    user: str
    create_time: datetime
    expire_time: datetime | None


class Identity(Struct):
    user: str
    role: Role


class Health(Struct):
    """`authority` is the certificate that a token's pin names. `problem` says why the head refuses changes."""

    version: int
    time: datetime
    authority: str
    problem: str
    term: int = 0
    """Grows each time that a head takes charge of a shared database."""


class AuditEntry(Struct):
    id: int
    time: datetime
    user: str
    action: str


class StepInfo(Struct):
    ended: bool
    exit_code: int | None
    error_message: str


class LaunchedTask(Struct):
    node: str
    step_id: str = ""
    """Empty until the launch has been started."""
    ended: bool = False
    exit_code: int | None = None
    signal: int = 0
    error_message: str = ""


class LaunchInfo(Struct):
    ended: bool
    tasks: list[LaunchedTask]
    """By rank."""
    variables: dict[str, str]


class Allocation(Struct):
    """`variables` are empty until the job's one task runs. The next sign of presence is due in `seconds`."""

    variables: dict[str, str]
    seconds: float


class Counts(Struct):
    """Sub-tasks by state. A Basic task counts as one."""

    configuring: int = 0
    queued: int = 0
    running: int = 0
    finished: int = 0
    failed: int = 0
    canceled: int = 0

    @property
    def ended(self) -> int:
        return self.finished + self.failed + self.canceled

    @property
    def total(self) -> int:
        return self.configuring + self.queued + self.running + self.ended


class JobInfo(Struct, kw_only=True):
    """A job as it stands. Other users see no variables, output or messages."""

    id: int
    state: JobState
    owner: str
    run_as: str
    origin_job: int | None
    spec: JobSpec
    counts: Counts
    progress: int
    create_time: datetime
    submit_time: datetime | None
    start_time: datetime | None
    end_time: datetime | None
    error_message: str
    pending_reason: str = ""
    requeue_count: int
    used_nodes: dict[str, int]
    """The most cores that the job has held on each node."""
    allocation: dict[str, int]
    """The cores that it holds now."""
    element: Element | None = None
    awaited_jobs: list[int] = []
    running_since: datetime | None = None
    """When it last left the queue, while it holds cores."""
    restarts: int = 0
    backfilled: bool = False
    gpus: dict[str, int] = {}
    """The GPUs that it holds now."""
    exit_status: int = 0
    """The highest among its tasks, in the form of wait(2): 256 times the exit code, or else the signal."""


class Result(Struct, kw_only=True):
    """One sub-task, or the one run of a Basic task. Until it ends, most fields are empty."""

    task_id: int
    subtask_id: int
    index: int
    input: str | None = None
    state: TaskState
    exit_code: int | None = None
    error_message: str = ""
    output: bytes = b""
    """The first and last 2 KiB of what went to no file."""
    output_size: int = 0
    error_output: bytes = b""
    """The same for standard error, if the task has `split_streams`."""
    error_output_size: int = 0
    nodes: dict[str, int] = {}
    start_time: datetime | None = None
    seconds: float = 0
    user_seconds: float = 0
    kernel_seconds: float = 0
    peak_memory_kb: int = 0
    retries: int = 0
    attempt: str | None = None
    sequence: int = 0


class TaskInfo(Struct, kw_only=True):
    """A task as it stands. Its spec leaves out `inputs`, which its sub-tasks show."""

    job_id: int
    id: int
    state: TaskState
    spec: TaskSpec
    counts: Counts
    start_time: datetime | None
    end_time: datetime | None
    error_message: str
    requeue_count: int
    result: Result | None = None
    """The run of a Basic task."""


class HistoryEntry(Struct):
    id: int
    time: datetime
    text: str


class GpuInfo(Struct):
    id: str
    model: str
    memory_mb: int
    job_id: int | None


class NodeInfo(Struct, kw_only=True):
    name: str
    state: NodeState
    connected: bool
    pid: int | None
    cores: int
    busy_cores: int
    sockets: int
    memory_mb: int
    free_memory_mb: int
    groups: list[str]
    remote: bool
    reason: str
    gpus: list[GpuInfo] = []
    pool: str = ""
    """The elastic pool that has borrowed it, and until when."""
    end_time: datetime | None = None


class CoreInfo(Struct):
    """Who has one core: nobody, a job, or a run of that job (as JOB.TASK or JOB.TASK.SUBTASK)."""

    node: str
    id: int
    available: bool
    job_id: int | None = None
    run: str | None = None
    running: bool = False


class PastRun(Struct):
    job_id: int
    task_id: int
    subtask_id: int
    state: TaskState
    start_time: datetime
    seconds: float


class ClusterInfo(Struct, kw_only=True):
    name: str
    pid: int
    problem: str
    stopping: bool
    nodes: list[NodeInfo]
    jobs: dict[JobState, int]
    tasks: Counts
    """The sub-tasks of the jobs that have not ended."""

"""What jobs have held and used: their lives, their attempts and steps, and the use so far of what runs."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from packhorse.model.api.common import Page, Request
from packhorse.model.reasons import EndCause
from packhorse.model.spec.states import JobState, TaskState
from packhorse.model.spec.values import Id
from packhorse.model.usage import ResourceUsage


class AttemptKind(StrEnum):
    RUN = "Run"  # One attempt at a sub-task. Its use includes that of its steps.
    COMMAND = "Command"  # The same without its steps. Only a run that had steps has one.
    STEP = "Step"


class Attempt(ResourceUsage, kw_only=True, gc=True):
    """A run or a step that has ended. A run's state is Queued if another attempt was to follow."""

    kind: AttemptKind
    job_id: int
    task_id: int
    subtask_id: int
    attempt: str
    """The id of the run, which its steps share."""
    life: int
    step: str = ""
    """A step of `srun` has a number. One of an MPI launcher has some other id."""
    name: str = ""
    """A step's program."""
    state: TaskState
    end_cause: EndCause | None
    exit_code: int | None
    signal: int
    error_message: str
    nodes: dict[str, int]
    """The cores that it had on each."""
    ranks: int = 1
    largest_rank: ResourceUsage | None = None
    """For a step, the highest of each figure among its ranks."""
    start_time: datetime
    seconds: float
    sequence: int
    """For paging."""


class AttemptFilter(Page, kw_only=True):
    """Steps and superseded runs, or with `latest` the last run of each sub-task. `after` is the last `sequence`."""

    latest: bool = False


class Life(Struct, kw_only=True):
    """One stay of a job in the queue and on its nodes. The state of an earlier life is Queued if it was interrupted."""

    number: int
    """How often the job had been restarted before."""
    submit_time: datetime | None
    start_time: datetime | None
    end_time: datetime | None
    state: JobState
    end_cause: EndCause | None
    exit_status: int
    nodes: dict[str, int]
    """The most cores that it was charged for on each. An exclusive job is charged whole nodes."""
    cores: int
    gpus: int | float
    memory_mb: int
    """Each is the most that it held at once."""
    core_seconds: float
    gpu_seconds: float
    """Both are what it held over time, which is what fair share, quotas and reports count."""


class JobUsage(Struct, kw_only=True):
    """What a job has held, and what its ended runs have used, superseded ones too."""

    lives: list[Life]
    """The last is the present one."""
    runs: int
    seconds: float
    longest_seconds: float
    used: ResourceUsage
    """Its peaks are those of the largest run."""
    most_busy_cores: float
    """The highest ratio of CPU time to run time, among runs of a second or more."""
    out_of_memory: int
    timed_out: int
    """How many runs were killed for each."""


class LiveQuery(Request, kw_only=True):
    job: Id | None = None


class LiveUse(ResourceUsage, kw_only=True, gc=True):
    """The use so far of a run's own command, or of one rank of one of its steps."""

    job_id: int
    task_id: int
    subtask_id: int
    step: str = ""
    rank: int = 0
    node: str
    seconds: float
    memory_kb: int
    """What it holds now."""
    busy_cores: float
    """How many cores it has kept busy since anyone last asked, or else since its start."""

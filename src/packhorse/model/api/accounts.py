"""What Slurm's accounting commands ask the head: first which jobs, and then their accounts, a page at a time."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from packhorse.model.api.common import Request
from packhorse.model.api.jobs import JobInfo
from packhorse.model.api.usage import Life
from packhorse.model.reasons import EndCause
from packhorse.model.spec.states import TaskState
from packhorse.model.spec.values import MAX_LISTED, Id, Names, Seconds
from packhorse.model.usage import ResourceUsage

ACCOUNTS_PER_PAGE = 500
BATCH = "batch"
"""The step that stands for a job's own commands."""


class AccountSearch(Request, kw_only=True):
    """The jobs with these ids, or in arrays with them. With none, those that had not ended by `since`."""

    ids: Annotated[list[Id], Meta(max_length=MAX_LISTED)] = []
    since: Seconds = 0
    until: Seconds | None = None
    """Leaves out the jobs that were made later."""
    users: Names = ()
    mine: bool = False
    """Only those that run as the caller, unless that is an administrator."""
    names: Names = ()
    projects: Names = ()


class AccountRequest(Request, kw_only=True):
    ids: Annotated[list[Id], Meta(max_length=ACCOUNTS_PER_PAGE)]
    steps: bool = True


class StepAccount(Struct, kw_only=True):
    """A step of `srun`, or all that the job ran itself in one life. While it runs, its use is not known here."""

    id: str
    name: str
    life: int
    state: TaskState
    end_cause: EndCause | None = None
    exit_code: int = 0
    signal: int = 0
    nodes: dict[str, int]
    ranks: int = 1
    start_time: datetime
    end_time: datetime | None = None
    used: ResourceUsage | None = None
    largest: ResourceUsage | None = None
    """The highest of each figure among its ranks."""


class JobAccount(Struct, kw_only=True):
    job: JobInfo
    """Without its variables."""
    lives: list[Life]
    steps: list[StepAccount]
    step_status: int
    stopped_by: str | None
    workdir: str
    gpus_per_node: int
    peak_memory_kb: int
    """Of its largest run in the present life, together with that run's steps."""


class Association(Struct):
    """A user, the projects that it has named lately, in lower case, and its recent use as fair share counts it."""

    user: str
    projects: list[str]
    use: float

"""HPC Pack's states and kinds, and the moves that a job may make."""

from enum import StrEnum
from functools import cached_property


class JobState(StrEnum):
    """Only a submission filter takes time, so readers see no other state between Configuring and Queued."""

    CONFIGURING = "Configuring"
    SUBMITTED = "Submitted"
    EXTERNAL_VALIDATION = "ExternalValidation"
    VALIDATING = "Validating"
    QUEUED = "Queued"
    RUNNING = "Running"
    FINISHING = "Finishing"
    CANCELING = "Canceling"
    FINISHED = "Finished"
    FAILED = "Failed"
    CANCELED = "Canceled"

    @cached_property
    def ended(self) -> bool:
        return self in _ENDED


class TaskState(StrEnum):
    CONFIGURING = "Configuring"
    SUBMITTED = "Submitted"
    VALIDATING = "Validating"
    QUEUED = "Queued"
    DISPATCHING = "Dispatching"
    RUNNING = "Running"
    CANCELING = "Canceling"
    FINISHING = "Finishing"
    FINISHED = "Finished"
    FAILED = "Failed"
    CANCELED = "Canceled"

    @cached_property
    def ended(self) -> bool:
        return self in _ENDED


_ENDED = frozenset({"Finished", "Failed", "Canceled"})

JOB_MOVES: dict[JobState, set[JobState]] = {
    JobState.CONFIGURING: {JobState.SUBMITTED, JobState.CANCELING},
    JobState.SUBMITTED: {JobState.VALIDATING, JobState.EXTERNAL_VALIDATION},
    JobState.EXTERNAL_VALIDATION: {JobState.VALIDATING, JobState.FAILED, JobState.CANCELING},
    JobState.VALIDATING: {JobState.QUEUED, JobState.FAILED},
    JobState.QUEUED: {JobState.RUNNING, JobState.FINISHING, JobState.CANCELING},
    JobState.RUNNING: {JobState.QUEUED, JobState.FINISHING, JobState.CANCELING},
    JobState.FINISHING: {JobState.FINISHED, JobState.FAILED},
    JobState.CANCELING: {JobState.CANCELED, JobState.QUEUED},
    JobState.FINISHED: set(),
    JobState.FAILED: {JobState.SUBMITTED},
    JobState.CANCELED: {JobState.SUBMITTED},
}


class TaskType(StrEnum):
    BASIC = "Basic"
    SWEEP = "ParametricSweep"
    NODE_PREP = "NodePrep"
    NODE_RELEASE = "NodeRelease"
    SERVICE = "Service"

    @cached_property
    def per_node(self) -> bool:
        """Runs as a node joins or leaves, and so is not part of the job's own work."""
        return self in ("NodePrep", "NodeRelease")

    @cached_property
    def per_resource(self) -> bool:
        """Has as many sub-tasks as the job's resources call for, rather than a number fixed in advance."""
        return self in ("NodePrep", "NodeRelease", "Service")


class Unit(StrEnum):
    CORE = "Core"
    SOCKET = "Socket"
    NODE = "Node"
    GPU = "Gpu"

    @property
    def noun(self) -> str:
        return "GPU" if self is Unit.GPU else self.lower()

    def amount(self, count: float) -> str:
        return f"{count} {self.noun}{'' if count == 1 else 's'}"


class Syntax(StrEnum):
    """Which placeholders a task's text holds."""

    NATIVE = "Native"  # {} and {:04}
    HPC_PACK = "HpcPack"  # * and %NAME%, and Windows paths
    SLURM = "Slurm"  # %j and the like, in stream paths only. The task gets the SLURM_* variables.


class Condition(StrEnum):
    """What a job waits for its parent to be."""

    FINISHED = "Finished"
    STARTED = "Started"  # Or ended without starting.
    ENDED = "Ended"
    UNSUCCESSFUL = "Unsuccessful"
    ANY_UNSUCCESSFUL = "AnyUnsuccessful"  # Of the parents in one array that have it, all ended and one is unsuccessful.
    CORRESPONDING = "Corresponding"  # An array's element with the job's own index is Finished, or all of them are.


class Hold(StrEnum):
    """Who may release a job that is held."""

    USER = "User"  # Its owner too.
    OPERATOR = "Operator"  # Only an operator or an administrator.


class PrologFlag(StrEnum):
    ALLOC = "Alloc"
    NO_HOLD = "NoHold"


class Forwarding(StrEnum):
    """On which of a job's nodes its tasks get the submitter's X11 display."""

    BATCH = "batch"  # The first, as for "first".
    FIRST = "first"
    LAST = "last"
    ALL = "all"


class Occasion(StrEnum):
    """What a job may mail about, besides its start and its end."""

    FAILURE = "Failure"  # It has ended badly, and not because someone canceled it.
    REQUEUE = "Requeue"
    INVALID_DEPENDENCY = "InvalidDependency"
    TIME_LIMIT = "TimeLimit"
    TIME_LIMIT_90 = "TimeLimit90"  # It has used this percentage of its run time.
    TIME_LIMIT_80 = "TimeLimit80"
    TIME_LIMIT_50 = "TimeLimit50"
    EACH_ELEMENT = "EachElement"  # The jobs of an array mail one by one.


class Mode(StrEnum):
    QUEUED = "Queued"
    BALANCED = "Balanced"


class Preemption(StrEnum):
    NONE = "None"
    GRACEFUL = "Graceful"
    IMMEDIATE = "Immediate"


class Bias(StrEnum):
    NONE = "NoBias"
    MEDIUM = "MediumBias"
    HIGH = "HighBias"


class NodeState(StrEnum):
    ONLINE = "Online"
    DRAINING = "Draining"  # Taken offline, with work still on it.
    OFFLINE = "Offline"
    DRAINED = "Drained"  # Offline for a stated reason.
    UNREACHABLE = "Unreachable"


class Affinity(StrEnum):
    ALL_JOBS = "AllJobs"
    NON_EXCLUSIVE_JOBS = "NonExclusiveJobs"
    NO_JOBS = "NoJobs"


class JobType(StrEnum):
    BATCH = "Batch"
    ADMIN = "Admin"  # Holds no cores, and runs each task at once on its required node.


class GroupOperator(StrEnum):
    INTERSECT = "Intersect"
    UNION = "Union"
    UNIFORM = "Uniform"


class Role(StrEnum):
    USER = "user"
    OPERATOR = "operator"
    ADMINISTRATOR = "administrator"


class TokenKind(StrEnum):
    USER = "user"
    JOIN = "join"
    NODE = "node"

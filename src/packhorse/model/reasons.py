"""Why a job or a run ended, and why a node is drained. Code decides by these, and the sentences are only for people."""

from enum import StrEnum


class EndCause(StrEnum):
    """Why a job or a run ended. One that simply finished has none."""

    EXIT_CODE = "ExitCode"  # The run exited with a code that does not count as success.
    TASK_FAILURE = "TaskFailure"  # The job failed because a task did.
    NOT_STARTED = "NotStarted"  # The run's program, folder or one of its files was missing.
    TIME_LIMIT = "TimeLimit"
    OUT_OF_MEMORY = "OutOfMemory"
    RUNNER_KILLED = "RunnerKilled"
    REQUEST = "Request"  # Someone canceled, finished or requeued it.
    PREEMPTION = "Preemption"
    NODE_FAILURE = "NodeFailure"
    NODE_WITHDRAWN = "NodeWithdrawn"  # Its node was taken offline, excluded, or given back to its pool.
    NODE_SET_UP = "NodeSetUp"  # A prolog, Node Preparation or a console failed.
    REFUSAL = "Refusal"  # By validation or by a filter.
    DEPENDENCY = "Dependency"
    RESERVATION = "Reservation"
    CLIENT_GONE = "ClientGone"
    SHUTDOWN = "Shutdown"


class DrainSource(StrEnum):
    """Who gave the reason for which a node is drained."""

    REQUEST = "Request"  # An operator, a hook's own script or a diagnostic run asked for it.
    HEALTH_CHECK = "HealthCheck"
    PROLOG = "Prolog"
    EPILOG = "Epilog"
    NODE = "Node"  # Its node manager reports a problem.

"""What a run does next. This only decides, from the stored run and the states of its jobs.

All of a run's jobs are created first, Configuring, so that each knows the others and no crash can leave one behind
that the run does not list. Then each in turn is given its tasks, submitted, awaited and read. However a run ends, it
ends by the one path: its remaining jobs are canceled, and then it is closed.
"""

from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct, field

from packhorse.diagnostics.model import DiagnosticRun, DiagnosticTest, Step, StepArgument
from packhorse.model.spec.states import JobState

QUEUE_SECONDS = 60
"""How long a job that goes through the queue may take to start."""


class Plan(Struct, omit_defaults=True):
    """What a PreStep has decided about the RunStep."""

    nodes: list[str] = []
    env: dict[str, str] = {}
    arguments: list[StepArgument] = []
    node_arguments: dict[str, list[StepArgument]] = {}


class Progress(Struct, kw_only=True):
    """What the head needs of a run until it has ended."""

    test: DiagnosticTest
    """As it was when the run began."""
    steps: list[Step]
    generation: str = field(name="stamp")  # As it is stored.
    """Random, so that no request key or credential fits another run with this id, after a backup was restored."""
    step_node: str = ""
    plan: Plan
    origin: str = ""
    """Where the PreStep had its copy of the run's folder."""
    allowance: int = 0
    read: list[Step] = []
    deadline: float | None = None
    """By when the present step's job must have started."""
    settled: bool = False
    """The findings are final, whatever steps are left."""


class Action(Enum):
    CREATE = auto()
    SUBMIT = auto()
    WAIT = auto()
    READ = auto()
    CANCEL = auto()
    CLOSE = auto()


def next_move(
    run: DiagnosticRun, progress: Progress, states: Mapping[Step, JobState | None], now: float
) -> tuple[Action, Step | None]:
    """`states` has None for a job that has been purged."""
    if not run.jobs and not progress.settled:
        return Action.CREATE, None
    step = next((each for each in progress.steps if each not in progress.read), None)
    if step is None or progress.settled or run.canceled_by:
        live = {each: state for each, state in states.items() if state and not state.ended}
        to_cancel = [each for each, state in live.items() if state not in (JobState.CANCELING, JobState.FINISHING)]
        if to_cancel:
            return Action.CANCEL, to_cancel[0]
        return (Action.WAIT, next(iter(live))) if live else (Action.CLOSE, None)
    state = states[step]
    if state is JobState.CONFIGURING:
        return Action.SUBMIT, step
    overdue = state is JobState.QUEUED and progress.deadline is not None and now > progress.deadline
    return Action.READ if state is None or state.ended or overdue else Action.WAIT, step

"""The node manager's decisions. Like the scheduler, it has no I/O and no clock."""

import math

from msgspec import Struct
from msgspec.structs import astuple

from packhorse.model.protocol.messages import (
    RUNNING,
    Acknowledge,
    Control,
    Desire,
    DesiredState,
    Heartbeat,
    Order,
    Orders,
    Outcome,
    Ping,
    Report,
    RunHook,
    Start,
    StartStep,
    Stop,
    StopTerms,
)
from packhorse.model.spec.desktops import Desktop
from packhorse.model.timers import Timers

PATIENCE_SECONDS = 5
"""How long a kill may take: once for the runner's own, and once more for ours."""
LINE_SECONDS = 0.2
"""How long a lease may wait behind others. That is twice what the head plans for."""
_BACKLOG_SECONDS = 1
"""How long it takes to read the orders that piled up during a silence."""
_RECHECK = ""
"""Among the deadlines of work, the one at which to ask the head again for the starts that were passed over."""


# Events, besides Orders from the head and a Report from the executor.


class Connected(Struct):
    pass


class Faltered(Struct):
    """The work's runner has died. A Report follows when all that it started has gone."""

    work_id: str


class Condition(Struct):
    problem: str
    """Why the machine can start nothing, or empty once it can again."""


class DesktopsSeen(Struct):
    desktops: tuple[Desktop, ...]


class Leaving(Struct):
    """The machine is shutting down."""


class Tick(Struct):
    pass


# Effects, besides a Start, StartStep, RunHook, Stop, Control or Ping for the executor.


class Send(Struct):
    message: Heartbeat | Report


class Destroy(Struct):
    """Kill the work's runner, which has not obeyed."""

    work_id: str


class Abandon(Struct):
    """Answer with an Abandoned event, although processes remain."""

    work_id: str


class Abandoned(Struct):
    report: Report


class Forget(Struct):
    work_id: str


Event = Connected | Orders | Report | Faltered | Abandoned | Condition | DesktopsSeen | Leaving | Tick
Effect = Send | Start | StartStep | RunHook | Stop | Control | Ping | Destroy | Abandon | Forget


class _Work(Struct):
    report: Report | None = None
    stop: StopTerms | None = None
    control: Control | None = None
    destroyed: bool = False
    stuck: bool = False
    """The head has been told that it ended, but some process would not die."""
    acknowledged: bool = False
    waiting: Start | None = None
    """Its order, while it waits in line. The executor knows nothing of it, so it is ordered again after a restart."""
    start_by: float = 0
    behind: str = ""
    """The work that was put in line behind it."""
    unsent: list[Report] = []
    """The last reports of those that were ahead of it. They go with its own, which saves the head a commit for each."""

    @property
    def ended(self) -> bool:
        return self.report is not None and self.report.ended


class NodeCore:
    def __init__(self, adopted: dict[str, Report | None]) -> None:
        self._work = {work_id: _Work(report) for work_id, report in adopted.items()}
        self._deadlines: Timers[str] = Timers()
        self._last_serial = 0
        self._problem = ""
        self._desktops: tuple[Desktop, ...] = ()
        self._leaving = False
        self._heard_at = self._silence = self._silence_ended = 0.0

    @property
    def is_idle(self) -> bool:
        return not self._work

    @property
    def wake_at(self) -> float | None:
        return self._deadlines.earliest()

    def heartbeat(self) -> Heartbeat:
        stuck = any(held.stuck for held in self._work.values())
        return Heartbeat(
            work_ids=[work_id for work_id, held in self._work.items() if not held.ended],
            reports=[held.report for held in self._work.values() if held.report and not held.acknowledged],
            problem="a process of an ended task cannot be killed" if stuck else self._problem,
            desktops=self._desktops,
            leaving=self._leaving,
        )

    def handle(self, event: Event, now: float) -> list[Effect]:
        match event:
            case Orders(serial, orders) if serial > self._last_serial:
                self._last_serial = serial
                self._note_contact(now)
                return [effect for order in orders for effect in self._obey(order, now)]
            case Report():
                return self._take_report(event, now)
            case Connected():
                self._last_serial, self._heard_at, self._silence = 0, now, 0
            case Faltered(work_id):
                self._work[work_id].destroyed = True
                self._deadlines.set(work_id, now + PATIENCE_SECONDS)
            case Abandoned(report):
                self._work[report.work_id].report, self._work[report.work_id].stuck = report, True
                return [Send(self.heartbeat())]  # One message, so that the cores are never seen to be free.
            case Condition(problem) if problem != self._problem:
                self._problem = problem
                return [Send(self.heartbeat())]
            case DesktopsSeen(desktops) if desktops != self._desktops:
                self._desktops = desktops
                return [Send(self.heartbeat())]
            case Leaving():
                self._leaving = True
                return [Send(self.heartbeat())]
            case Tick():
                return [effect for work_id in self._deadlines.pop_due(now) for effect in self._expire(work_id, now)]
        return []

    def _note_contact(self, now: float) -> None:
        if now - self._heard_at > self._silence or now >= self._silence_ended + _BACKLOG_SECONDS:
            self._silence, self._silence_ended = now - self._heard_at, now
        self._heard_at = now

    def _obey(self, order: Order, now: float) -> list[Effect]:
        match order:
            case Ping():
                return [Send(self.heartbeat()), order]
            case Start() if self._admit(order.work_id, order.patience):
                return self._line_up(order, now) if order.after else [order]
            case RunHook() if self._admit(order.work_id, math.inf):
                return [order]
            case StartStep(first, ranks):
                new = {work_id: rank for work_id, rank in ranks.items() if self._admit(work_id, first.patience)}
                return [StartStep(first, new, order.parts)] if new else []
            case Desire(work_ids, state):
                return [effect for work_id in work_ids for effect in self._reconcile(work_id, state, now)]
            case Acknowledge(work_id) if (held := self._work.get(work_id)) and held.ended:
                held.acknowledged = True
                return self._forget_if_done(work_id)
        return []

    def _admit(self, work_id: str, patience: float) -> bool:
        """Take on work, unless it is here already or its order is too old to trust."""
        if work_id in self._work:
            return False
        if self._silence > patience:
            # It may have waited here while this node was frozen, and have long since run elsewhere.
            self._deadlines.set(_RECHECK, self._silence_ended + _BACKLOG_SECONDS)
            return False
        self._work[work_id] = _Work()
        return True

    def _line_up(self, order: Start, now: float) -> list[Effect]:
        held, ahead = self._work[order.work_id], self._work.get(order.after)
        held.waiting, held.start_by = order, now + LINE_SECONDS
        if ahead is None or ahead.ended or ahead.behind:  # Orders were lost, and other work may have the cores by now.
            return self._hand_back(order.work_id)
        ahead.behind = order.work_id
        self._deadlines.set(order.work_id, held.start_by)
        return []

    def _hand_back(self, work_id: str) -> list[Effect]:
        """Give up a lease if it waits in line, and all that wait behind it."""
        effects: list[Effect] = []
        while (held := self._work.get(work_id)) and held.waiting:
            self._deadlines.cancel(work_id)
            held.waiting, held.report = None, Report(work_id)
            effects.append(Send(held.report))
            work_id = held.behind
        return effects

    def _reconcile(self, work_id: str, desired: DesiredState, now: float) -> list[Effect]:
        """The effects that close the gap between what the head desires and what the runner has been told."""
        held, stop = self._work.get(work_id), desired.stop
        if held is None and stop:  # Its start was lost, and the head will not send another.
            report = Report(work_id)
            self._work[work_id] = _Work(report)
            return [Send(report)]
        if held and held.waiting:
            return [] if desired == RUNNING else self._hand_back(work_id)
        if held is None or held.ended:
            return []
        effects: list[Effect] = [self._stop(work_id, stop, now)] if stop and stop != held.stop else []
        if desired.signals or desired.suspended is not None:
            control = Control(work_id, desired.signals, bool(desired.suspended))
            if control != held.control:
                held.control = control
                effects.append(control)
        return effects

    def _stop(self, work_id: str, stop: StopTerms, now: float) -> Stop:
        held = self._work[work_id]
        if held.stop and stop.delay + stop.grace < held.stop.delay + held.stop.grace and not held.destroyed:
            self._deadlines.cancel(work_id)
        held.stop = stop
        self._watch(work_id, now)
        return Stop(*astuple(stop), work_id=work_id)

    def _take_report(self, report: Report, now: float) -> list[Effect]:
        held = self._work[report.work_id]
        if held.stuck:
            held.stuck = not report.ended
            return [*self._forget_if_done(report.work_id), Send(self.heartbeat())]
        held.report = report
        reports, held.unsent = [*held.unsent, report], []
        if not report.ended:
            self._watch(report.work_id, now)
            return [*map(Send, reports)]
        self._deadlines.cancel(report.work_id)
        behind = self._work.get(held.behind)
        went_well = not held.stop and [result.outcome for result in report.results] == [Outcome.EXITED]
        if behind and (order := behind.waiting) and went_well and now < behind.start_by:
            self._deadlines.cancel(held.behind)
            behind.waiting, behind.unsent = None, reports
            return [order]
        return [*map(Send, reports), *self._hand_back(held.behind)]

    def _watch(self, work_id: str, now: float) -> None:
        """Set a deadline once it is certain that the running sub-task has been told to end."""
        held = self._work[work_id]
        stop = held.stop
        if stop is None or work_id in self._deadlines:
            return
        if stop.victims is None or (held.report and held.report.running in stop.victims):
            self._deadlines.set(work_id, now + stop.delay + stop.grace + stop.clean_up + PATIENCE_SECONDS)

    def _expire(self, work_id: str, now: float) -> list[Effect]:
        if work_id == _RECHECK:
            self._silence = 0
            return [Send(self.heartbeat())]
        held = self._work[work_id]
        if held.waiting:
            return self._hand_back(work_id)
        if held.destroyed:
            return [Abandon(work_id)]
        held.destroyed = True
        self._deadlines.set(work_id, now + PATIENCE_SECONDS)
        return [Destroy(work_id)]

    def _forget_if_done(self, work_id: str) -> list[Effect]:
        held = self._work[work_id]
        if held.stuck or not held.acknowledged:
            return []
        del self._work[work_id]
        return [Forget(work_id)]

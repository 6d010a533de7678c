"""The node manager's decisions. Like the scheduler, it has no I/O and no clock."""

from msgspec import Struct

from packhorse.model.desktops import Desktop
from packhorse.model.messages import Acknowledge, Heartbeat, Order, Orders, Ping, Report, RunHook, Start, Stop
from packhorse.model.timers import Timers

PATIENCE_SECONDS = 5
"""How long a kill may take: once for the runner's own, and once more for ours."""
_BACKLOG_SECONDS = 1
"""How long it takes to read the orders that piled up during a silence."""
_RECHECK = ""
"""Among the deadlines of leases, the one at which to ask the head again for the starts that were passed over."""


# Events, besides Orders from the head and a Report from the executor.


class Connected(Struct):
    pass


class Faltered(Struct):
    """The lease's runner has died. A Report follows when all that it started has gone."""

    lease: str


class DesktopsSeen(Struct):
    desktops: tuple[Desktop, ...]


class Tick(Struct):
    pass


# Effects, besides a Start, RunHook, Stop or Ping for the executor.


class Send(Struct):
    message: Heartbeat | Report


class Destroy(Struct):
    """Kill the lease's runner, which has not obeyed."""

    lease: str


class Abandon(Struct):
    """Answer with an Abandoned event, although processes remain."""

    lease: str


class Abandoned(Struct):
    report: Report


class Forget(Struct):
    lease: str


Event = Connected | Orders | Report | Faltered | Abandoned | DesktopsSeen | Tick
Effect = Send | Start | RunHook | Stop | Ping | Destroy | Abandon | Forget


class _Lease(Struct):
    report: Report | None = None
    stop: Stop | None = None
    destroyed: bool = False
    stuck: bool = False
    """The head has been told that it ended, but some process would not die."""
    acknowledged: bool = False

    @property
    def ended(self) -> bool:
        return self.report is not None and self.report.ended


class NodeCore:
    def __init__(self, adopted: dict[str, Report | None]) -> None:
        self._leases = {lease: _Lease(report) for lease, report in adopted.items()}
        self._deadlines: Timers[str] = Timers()
        self._last_serial = 0
        self._desktops: tuple[Desktop, ...] = ()
        self._heard_at = self._silence = self._silence_ended = 0.0

    @property
    def wake_at(self) -> float | None:
        return self._deadlines.earliest()

    def heartbeat(self) -> Heartbeat:
        stuck = any(held.stuck for held in self._leases.values())
        return Heartbeat(
            leases=[lease for lease, held in self._leases.items() if not held.ended],
            reports=[held.report for held in self._leases.values() if held.report and not held.acknowledged],
            problem="a process of an ended task cannot be killed" if stuck else "",
            desktops=self._desktops,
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
            case Faltered(lease):
                self._leases[lease].destroyed = True
                self._deadlines.set(lease, now + PATIENCE_SECONDS)
            case Abandoned(report):
                self._leases[report.lease].report, self._leases[report.lease].stuck = report, True
                return [Send(self.heartbeat())]  # One message, so that the cores are never seen to be free.
            case DesktopsSeen(desktops) if desktops != self._desktops:
                self._desktops = desktops
                return [Send(self.heartbeat())]
            case Tick():
                return [self._escalate(lease, now) for lease in self._deadlines.pop_due(now)]
        return []

    def _note_contact(self, now: float) -> None:
        if now - self._heard_at > self._silence or now >= self._silence_ended + _BACKLOG_SECONDS:
            self._silence, self._silence_ended = now - self._heard_at, now
        self._heard_at = now

    def _obey(self, order: Order, now: float) -> list[Effect]:
        if isinstance(order, Ping):
            return [Send(self.heartbeat()), order]
        held = self._leases.get(order.lease)
        match order:
            case Start() if held is None and self._silence > order.patience:
                # It may have waited here while this node was frozen, and have long since run elsewhere.
                self._deadlines.set(_RECHECK, self._silence_ended + _BACKLOG_SECONDS)
            case Start() | RunHook() if held is None:
                self._leases[order.lease] = _Lease()
                return [order]
            case Stop() if held is None:  # Its Start was lost, and the head will not send another.
                report = Report(order.lease)
                self._leases[order.lease] = _Lease(report)
                return [Send(report)]
            case Stop() if held and not held.ended and order != held.stop:
                if held.stop and order.grace < held.stop.grace and not held.destroyed:
                    self._deadlines.cancel(order.lease)
                held.stop = order
                self._watch(held, now)
                return [order]
            case Acknowledge() if held and held.ended:
                held.acknowledged = True
                return self._forget_if_done(order.lease)
        return []

    def _take_report(self, report: Report, now: float) -> list[Effect]:
        held = self._leases[report.lease]
        if held.stuck:
            held.stuck = not report.ended
            return [*self._forget_if_done(report.lease), Send(self.heartbeat())]
        held.report = report
        if report.ended:
            self._deadlines.cancel(report.lease)
        else:
            self._watch(held, now)
        return [Send(report)]

    def _watch(self, held: _Lease, now: float) -> None:
        """Set a deadline once it is certain that the running sub-task has been told to end."""
        stop = held.stop
        if stop is None or stop.lease in self._deadlines:
            return
        if stop.victims is None or (held.report and held.report.running in stop.victims):
            self._deadlines.set(stop.lease, now + stop.grace + stop.clean_up + PATIENCE_SECONDS)

    def _escalate(self, lease: str, now: float) -> Effect:
        if lease == _RECHECK:
            self._silence = 0
            return Send(self.heartbeat())
        held = self._leases[lease]
        if held.destroyed:
            return Abandon(lease)
        held.destroyed = True
        self._deadlines.set(lease, now + PATIENCE_SECONDS)
        return Destroy(lease)

    def _forget_if_done(self, lease: str) -> list[Effect]:
        held = self._leases[lease]
        if held.stuck or not held.acknowledged:
            return []
        del self._leases[lease]
        return [Forget(lease)]

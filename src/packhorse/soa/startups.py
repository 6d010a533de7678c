"""Decides when a node has had long enough to bring up a host."""

from packhorse.soa.events import Attempt, Exclude, Poll, Warn


class Startups:
    """The hosts that are due. Only a poll brings a judgement, so a head that is away gets no node blamed."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._up: set[int] = set()
        self._latest_up: dict[str, int] = {}
        self._failures: dict[str, Attempt] = {}
        self._waiting_since: dict[str, float] = {}
        self._warned = False

    def came_up(self, node: str, number: int) -> None:
        self._up.add(number)
        self._latest_up[node] = max(number, self._latest_up.get(node, 0))
        self._failures.pop(node, None)
        self._waiting_since.pop(node, None)

    def review(self, poll: Poll, now: float) -> list[Exclude | Warn]:
        effects: list[Exclude | Warn] = []
        for run in poll.ended:
            self._up.discard(run.number)
            if run.failure and run.number > self._latest_up.get(run.node, 0):
                self._failures[run.node] = run
                effects += self._warning(run)
        # A host that fails at once is rarely seen running, but the job keeps its node between the attempts.
        self._failures = {node: self._failures[node] for node in poll.nodes if node in self._failures}
        lacking = [*self._failures, *(run.node for run in poll.running if run.number not in self._up)]
        self._waiting_since = {node: self._waiting_since.get(node, now) for node in lacking}
        for node in [node for node, since in self._waiting_since.items() if now - since >= self._period]:
            del self._waiting_since[node]
            reason = f"A host did not come up on {node} within {self._period:g} s (EndpointNotFoundRetryPeriod)."
            failed = self._failures.pop(node, None)
            effects.append(Exclude(node, f"{reason}\n{failed.failure}" if failed else reason))
        return effects

    def _warning(self, run: Attempt) -> list[Warn]:
        """The period is minutes long, and whoever has just broken a service should not have to sit through it."""
        if self._warned:
            return []
        self._warned = True
        last_line = run.failure.rpartition("\n")[2]
        return [Warn(f"A host did not start on {run.node}, and will be tried again: {last_line}")]

"""Lines up a job's short tasks behind the leases that it has just opened, so that no slot waits for the head.

A line is to different tasks what one lease is to the sub-tasks of a sweep. It holds about `LEASE_SECONDS` of work, and
is never added to, so its slots pass through placement as often. The node hands back what has waited too long.
"""

from itertools import islice

from packhorse.model.spec.states import TaskType
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.execution import leases, tasks
from packhorse.scheduler.execution.orders import LEASE_SECONDS
from packhorse.scheduler.placement import needs
from packhorse.scheduler.requirements import Selector
from packhorse.scheduler.state import Job, Lease, Task

_HAND_OVER_SECONDS = 0.001
"""What a node takes between two leases, and which no result shows."""


def line_up(cluster: Cluster, job: Job, selector: Selector, opened: int, budget: int) -> None:
    """Put at most `budget` ready tasks behind the job's last `opened` leases."""
    by_duration = int(LEASE_SECONDS / (job.mean_seconds + _HAND_OVER_SECONDS)) - 1
    if by_duration < 1 or not (job.runs_measured and job.graph.ready):
        return
    fronts = [lease for lease in islice(reversed(job.leases.values()), opened) if _may_wait(job, lease.task)]
    if not fronts:
        return
    # Lines shrink to the end, so that slots end together and the job still shows a need for more.
    fair_share = len(job.graph.ready) // (job.busy + 1)
    length = min(by_duration, 4 * job.runs_measured, fair_share, budget // len(fronts))
    for front in reversed(fronts):
        _fill(cluster, job, selector, front, length)
        tasks.settle(cluster, job)


def _fill(cluster: Cluster, job: Job, selector: Selector, last: Lease, length: int) -> None:
    for task in map(job.task, job.graph.ready[:length]):
        if not (last.sent and _may_wait(job, task) and needs.preferences(cluster, job, task, selector) == [selector]):
            return  # Nothing passes it, or it might wait for ever.
        last = leases.open_lease(cluster, job, task, dict(last.slots), ahead=last)


def _may_wait(job: Job, task: Task) -> bool:
    """Whether any one unit will do for it, and nothing hangs on the head's hearing at once that it began or failed."""
    spec = task.spec
    if spec.type is not TaskType.BASIC or spec.piped_input or not needs.is_plain(job, task):
        return False
    return spec.is_rerunnable and not task.has_lost_run and tasks.failure_limit(job, task) > 1

"""Signals for running work. Each is stored with its lease or step, and is part of that one's desired state."""

from collections.abc import Iterable

from packhorse.model.protocol.messages import Desire, Signal
from packhorse.model.spec.signals import PASSED_ON, Reach
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.execution import orders
from packhorse.scheduler.state import Job, Lease, Step


def under_way(job: Job) -> list[Lease]:
    """The job's own work on nodes. Node tasks and hooks are neither signalled nor suspended."""
    return [lease for lease in job.leases.values() if lease.sent and not lease.task.spec.type.per_node]


def send(cluster: Cluster, leases: Iterable[Lease], number: int, reach: Reach) -> None:
    for lease in leases:
        if lease.signals is None or not lease.sent or lease.ahead:
            continue
        to_command = reach is not Reach.STEPS and not lease.task.spec.allocation_only
        if to_command:
            lease.signals = _with(lease.signals, number, whole_tree=reach is Reach.ALL)
            cluster.changes.leases[lease.id] = lease
            cluster.send(lease.node, Desire([lease.id], orders.state_of_lease(cluster, lease)))
        for step in lease.live_steps.values() if reach is not Reach.COMMAND else ():
            through_srun = to_command and step.attached and number in PASSED_ON
            if not through_srun:
                send_to_step(cluster, step, number)


def send_to_step(cluster: Cluster, step: Step, number: int) -> None:
    if step.shares:
        step.signals = _with(step.signals, number, whole_tree=True)
        cluster.changes.steps[step.job_id, step.id] = step
        _tell_ranks(cluster, step)


def warn(cluster: Cluster, job: Job, leases: Iterable[Lease]) -> None:
    if warning := job.spec.warning_signal:
        send(cluster, leases, warning.signal, warning.reach)


def tell_of_suspension(cluster: Cluster, job: Job) -> None:
    for lease in under_way(job):
        cluster.send(lease.node, Desire([lease.id], orders.state_of_lease(cluster, lease)))
        for step in lease.live_steps.values():
            _tell_ranks(cluster, step)


def _tell_ranks(cluster: Cluster, step: Step) -> None:
    for share in step.shares.values():
        cluster.send(share.node, Desire(list(share.running), orders.state_of_share(cluster, share)))


def _with(earlier: tuple[Signal, ...], number: int, *, whole_tree: bool) -> tuple[Signal, ...]:
    others = (each for each in earlier if (each.number, each.whole_tree) != (number, whole_tree))
    return *others, Signal(earlier[-1].serial + 1 if earlier else 1, number, whole_tree)

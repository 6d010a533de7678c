"""How a job joins and leaves nodes. Every way of leaving a node that still answers passes through `shrink`."""

from collections.abc import Callable

from packhorse.model.reasons import EndCause
from packhorse.model.records import LEAVING, Stage, Verdict
from packhorse.model.slots import core_count
from packhorse.model.spec.states import JobState, TaskState, TaskType, Unit
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.execution import desktops, hooks, leases
from packhorse.scheduler.resources import allocation
from packhorse.scheduler.state import Holding, Job, Node

_CHORES = {Stage.PREPARING: TaskType.NODE_PREP, Stage.RELEASING: TaskType.NODE_RELEASE}


def shrink(cluster: Cluster, job: Job, floor: int, where: Callable[[Node], bool] | None = None) -> None:
    """Give back idle units until the job holds only `floor`."""
    if job.held <= floor:
        return
    # Nodes that can be left altogether go first.
    eligible = (holding for holding in job.idle_holdings.values() if not where or where(cluster.nodes[holding.node]))
    for holding in sorted(eligible, key=lambda holding: bool(holding.leases)):
        node = cluster.nodes[holding.node]
        if holding.chore:
            continue
        idle = node.units(job.unit, holding.idle)
        spare = idle[max(0, len(idle) - (job.held - floor)) :]
        leaving = len(spare) == len(idle) and not holding.leases
        if leaving:  # One unit stays for Node Release. Epilog keeps them all, as it may have yet to clean up there.
            spare = [] if allocation.owes_epilog(cluster, holding) else spare[1:]
        if spare:
            allocation.give_back(cluster, job, holding, [core for unit in spare for core in unit])
        if leaving and holding.stage in (Stage.WAITING, Stage.PROLOG):
            allocation.wind_up(cluster, job, holding)
        elif leaving:
            allocation.set_stage(cluster, job, holding, Stage.RELEASING)
        if job.held <= floor:
            return


def evict(cluster: Cluster, job: Job, node: str, reason: str) -> None:
    """Requeue the job's runs on a node that it may not use any more. It leaves once they have ended."""
    for lease in list(job.holdings[node].leases.values()) if node in job.holdings else ():
        if not lease.verdict_on(0):
            leases.stop(cluster, lease, Verdict(TaskState.QUEUED, reason, EndCause.NODE_WITHDRAWN, requeues=1))


def follow_up(cluster: Cluster, job: Job) -> None:
    """Start the hooks and chores that changed holdings call for, and write the changes into the job's history."""
    while job.changed_holdings:
        batch, job.changed_holdings = list(job.changed_holdings.values()), {}
        for holding in batch:
            if holding.cores and holding.stage is not Stage.READY and not (holding.chore or holding.hook):
                _proceed(cluster, job, holding)
            _announce(cluster, job, holding)


def release_seconds(cluster: Cluster, job: Job) -> float:
    """The part of the job's run time that is set aside for Node Release."""
    task = job.special.get(TaskType.NODE_RELEASE)
    timeout = cluster.settings.release_timeout
    return min(task.spec.runtime or timeout, timeout) if task else 0


def _proceed(cluster: Cluster, job: Job, holding: Holding) -> None:
    match holding.stage:
        case Stage.WAITING if job.state is JobState.RUNNING and not (job.hook or job.ending):
            allocation.set_stage(cluster, job, holding, Stage.PROLOG)
        case Stage.PROLOG if has_use_for(job, holding):
            _begin_prolog(cluster, job, holding)
        case Stage.PREPARING | Stage.RELEASING:
            _begin_chore(cluster, job, holding)
        case Stage.EPILOG if not holding.leases and desktops.leave_console(cluster, holding):
            if allocation.owes_epilog(cluster, holding):
                hooks.begin_epilog(cluster, job, holding)
            else:
                allocation.drop(cluster, job, holding)


def has_use_for(job: Job, holding: Holding) -> bool:
    """A job that ends gracefully lets its runs go on, and they may yet start steps on the node."""
    return not job.ending or any(not lease.verdict_on(0) for lease in holding.leases.values())


def pass_prolog(cluster: Cluster, job: Job, holding: Holding) -> None:
    if allocation.stage_after_prolog(job) is Stage.READY:
        leases.make_ready(cluster, job, holding)
    else:
        allocation.set_stage(cluster, job, holding, Stage.PREPARING)


def _begin_prolog(cluster: Cluster, job: Job, holding: Holding) -> None:
    settings, work = cluster.settings, list(holding.leases.values())
    awaited = any(leases.awaits_prolog(cluster, lease, holding.node) for lease in work)
    stepped = any(holding.node in step.shares for lease in work for step in lease.live_steps.values())
    if not (settings.prolog or settings.scratch):
        pass_prolog(cluster, job, holding)
        return
    if awaited or stepped or settings.prolog_flags or job.special:
        hooks.begin_prolog(cluster, job, holding)
    for lease in work:
        leases.send_if_ready(cluster, lease)


def _begin_chore(cluster: Cluster, job: Job, holding: Holding) -> None:
    task = job.chore_task(_CHORES[holding.stage])
    releasing = holding.stage is Stage.RELEASING
    hurried = holding.preempted or (job.ending and job.ending.force)
    if releasing and (task is None or hurried or not release_seconds(cluster, job)):
        allocation.wind_up(cluster, job, holding)
    elif task:
        node = cluster.nodes[holding.node]
        if node.connected and not node.strays:  # Else a step of the job may still be alive. It is due again later.
            leases.open_lease(cluster, job, task, {holding.node: sorted(holding.cores)})
    else:  # The user has canceled Node Preparation.
        leases.make_ready(cluster, job, holding)


def _announce(cluster: Cluster, job: Job, holding: Holding) -> None:
    before, now, name = holding.announced, len(holding.cores), holding.node
    if now == before or (now and holding.stage in LEAVING) or (not before and job.running_since is None):
        return
    holding.announced, cores = now, core_count(holding.cores)
    amount = Unit.CORE.amount(cores) + f" and {Unit.GPU.amount(now - cores)}" * (now > cores)
    if not now:
        cluster.note(job, f"Ended on {name}")
    elif not before:
        cluster.note(job, f"Started on {name} with {amount}")
    else:
        cluster.note(job, f"Allocation {'increased' if now > before else 'reduced'} to {amount} on {name}")
    if now and cores > job.used_nodes.get(name, -1):
        job.used_nodes[name] = cores
        cluster.changes.jobs[job.id] = job

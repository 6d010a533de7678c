"""How a job joins and leaves nodes. Every way of leaving a node that still answers passes through `shrink`."""

from collections.abc import Callable

from packhorse.model.reasons import EndCause
from packhorse.model.records import LEAVING, Disposition, NodeStage
from packhorse.model.slots import core_count
from packhorse.model.spec.states import JobState, TaskState, TaskType, Unit
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.execution import desktops, hooks, leases
from packhorse.scheduler.resources import allocator
from packhorse.scheduler.state import Job, Node, NodeAllocation

_NODE_TASKS = {NodeStage.PREPARING: TaskType.NODE_PREP, NodeStage.RELEASING: TaskType.NODE_RELEASE}


def shrink(cluster: Cluster, job: Job, floor: int, where: Callable[[Node], bool] | None = None) -> None:
    """Give back idle units until the job holds only `floor`."""
    if job.held <= floor:
        return
    # Nodes that can be left altogether go first.
    eligible = (each for each in job.footprint.idle.values() if not where or where(cluster.nodes[each.node]))
    for allocation in sorted(eligible, key=lambda allocation: bool(allocation.leases)):
        node = cluster.nodes[allocation.node]
        if allocation.node_task:
            continue
        idle = node.units(job.unit, allocation.idle)
        spare = idle[max(0, len(idle) - (job.held - floor)) :]
        leaving = len(spare) == len(idle) and not allocation.leases
        if leaving:  # One unit stays for Node Release. Epilog keeps them all, as it may have yet to clean up there.
            spare = [] if allocator.owes_epilog(cluster, allocation) else spare[1:]
        if spare:
            allocator.give_back(cluster, job, allocation, [core for unit in spare for core in unit])
        if leaving and allocation.stage in (NodeStage.WAITING, NodeStage.PROLOG):
            allocator.wind_up(cluster, job, allocation)
        elif leaving:
            allocator.set_stage(cluster, job, allocation, NodeStage.RELEASING)
        if job.held <= floor:
            return


def evict(cluster: Cluster, job: Job, node: str, reason: str) -> None:
    """Requeue the job's attempts on a node that it may not use any more. It leaves once they have ended."""
    if allocation := job.allocations.get(node):
        leases.stop_on(cluster, allocation, Disposition(TaskState.QUEUED, reason, EndCause.NODE_WITHDRAWN, requeues=1))


def follow_up(cluster: Cluster, job: Job) -> None:
    """Start the hooks and node tasks that changed allocations call for, and note the changes in the history."""
    while job.footprint.changed:
        batch, job.footprint.changed = list(job.footprint.changed.values()), {}
        for allocation in batch:
            waits = allocation.node_task or allocation.hook
            if allocation.slots and allocation.stage is not NodeStage.READY and not waits:
                _proceed(cluster, job, allocation)
            _announce(cluster, job, allocation)


def release_seconds(cluster: Cluster, job: Job) -> float:
    """The part of the job's run time that is set aside for Node Release."""
    task = job.graph.special.get(TaskType.NODE_RELEASE)
    timeout = cluster.settings.release_timeout
    return min(task.spec.runtime or timeout, timeout) if task else 0


def _proceed(cluster: Cluster, job: Job, allocation: NodeAllocation) -> None:
    match allocation.stage:
        case NodeStage.WAITING if job.state is JobState.RUNNING and not (job.hook or job.ending):
            allocator.set_stage(cluster, job, allocation, NodeStage.PROLOG)
        case NodeStage.PROLOG if has_use_for(job, allocation):
            _begin_prolog(cluster, job, allocation)
        case NodeStage.PREPARING | NodeStage.RELEASING:
            _begin_node_task(cluster, job, allocation)
        case NodeStage.EPILOG if not allocation.leases and desktops.leave_console(cluster, allocation):
            if allocator.owes_epilog(cluster, allocation):
                hooks.begin_epilog(cluster, job, allocation)
            else:
                allocator.drop(cluster, job, allocation)


def has_use_for(job: Job, allocation: NodeAllocation) -> bool:
    """A job that ends gracefully lets its attempts go on, and they may yet start steps on the node."""
    return not job.ending or any(not lease.disposition_of(0) for lease in allocation.leases.values())


def pass_prolog(cluster: Cluster, job: Job, allocation: NodeAllocation) -> None:
    if allocator.stage_after_prolog(job) is NodeStage.READY:
        leases.make_ready(cluster, job, allocation)
    else:
        allocator.set_stage(cluster, job, allocation, NodeStage.PREPARING)


def _begin_prolog(cluster: Cluster, job: Job, allocation: NodeAllocation) -> None:
    settings, work = cluster.settings, list(allocation.leases.values())
    awaited = any(leases.awaits_prolog(cluster, lease, allocation.node) for lease in work)
    stepped = any(allocation.node in step.shares for lease in work for step in lease.live_steps.values())
    if not (settings.prolog or settings.scratch):
        pass_prolog(cluster, job, allocation)
        return
    if awaited or stepped or settings.prolog_flags or job.graph.special:
        hooks.begin_prolog(cluster, job, allocation)
    for lease in work:
        leases.send_if_ready(cluster, lease)


def _begin_node_task(cluster: Cluster, job: Job, allocation: NodeAllocation) -> None:
    task = job.node_task(_NODE_TASKS[allocation.stage])
    releasing = allocation.stage is NodeStage.RELEASING
    hurried = allocation.preempted or (job.ending and job.ending.force)
    if releasing and (task is None or hurried or not release_seconds(cluster, job)):
        allocator.wind_up(cluster, job, allocation)
    elif task:
        node = cluster.nodes[allocation.node]
        if node.connected and not node.orphans:  # Else a step of the job may still be alive. It is due again later.
            leases.open_lease(cluster, job, task, {allocation.node: sorted(allocation.slots)})
    else:  # The user has canceled Node Preparation.
        leases.make_ready(cluster, job, allocation)


def _announce(cluster: Cluster, job: Job, allocation: NodeAllocation) -> None:
    before, now, name = allocation.announced, len(allocation.slots), allocation.node
    if now == before or (now and allocation.stage in LEAVING) or (not before and job.running_since is None):
        return
    allocation.announced, cores = now, core_count(allocation.slots)
    amount = Unit.CORE.amount(cores)
    if now > cores:
        amount += f" and {Unit.GPU.amount(now - cores)}"
    if not now:
        cluster.note(job, f"Ended on {name}")
    elif not before:
        cluster.note(job, f"Started on {name} with {amount}")
    else:
        cluster.note(job, f"Allocation {'increased' if now > before else 'reduced'} to {amount} on {name}")
    if now and cores > job.used_nodes.get(name, -1):
        job.used_nodes[name] = cores
        cluster.changes.jobs[job.id] = job

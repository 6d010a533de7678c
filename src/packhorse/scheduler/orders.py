"""Writes the orders for a lease from the present state, so that any order can be given again."""

from msgspec.structs import replace

from packhorse.model.messages import Retry, Start, Stop
from packhorse.model.states import Affinity, TaskType
from packhorse.scheduler.state import Cluster, Lease, Step

LEASE_SECONDS = 0.1
"""How much work a lease holds, by the measured durations of its task."""
CONFIRM_SECONDS = 0.02
"""A first run that ends sooner goes from Dispatching straight to its end, which saves a commit."""


def current_order(cluster: Cluster, lease: Lease) -> Start | Stop:
    halt = lease.halt
    if halt is None:
        return _start(cluster, lease, lease.node)
    return Stop(lease.id, None if halt.verdict else list(halt.verdicts), 0 if halt.force else _grace(cluster, lease))


def step_order(cluster: Cluster, step: Step) -> Start | Stop:
    """A step is stopped with its parent."""
    order = current_order(cluster, step.parent)
    if isinstance(order, Stop) and (order.victims is None or order.victims):
        return Stop(step.id, None, order.grace)
    return replace(_start(cluster, step.parent, step.node), lease=step.id, step=step.command, report_after=None)


def _start(cluster: Cluster, lease: Lease, node: str) -> Start:
    job, task, spec, settings = lease.job, lease.task, lease.task.spec, cluster.settings
    runtime = spec.runtime
    if spec.type is TaskType.NODE_RELEASE:
        runtime = min(runtime or settings.release_timeout, settings.release_timeout)
    exempt = settings.affinity is Affinity.NON_EXCLUSIVE_JOBS and job.spec.exclusive
    prefetched, memory = len(lease.numbers) > 1, job.spec.process_memory
    return Start(
        lease=lease.id,
        numbers=lease.numbers,
        inputs=[spec.inputs[number - 1] for number in lease.numbers] if spec.inputs else [],
        retries=_retries(lease),
        requeue_count=task.requeue_count,
        job_id=job.id,
        job_name=job.spec.name,
        job_runtime=job.spec.runtime,
        job_stamp=job.stamp,
        user=job.run_as,
        task_id=task.id,
        system_id=task.system_id,
        task=replace(spec, inputs=[]) if spec.inputs else spec,
        umask=job.spec.umask,
        job_env=job.spec.env,
        cluster_env=cluster.env,
        path_map=settings.path_map,
        node=node,
        cores=lease.cores[node],
        memory_mb=memory and memory * cluster.nodes[node].count(job.unit, lease.cores[node]),
        nodes=[(name, len(cores)) for name, cores in lease.cores.items()],
        exclusive=task.spec.runs_alone,
        pin=settings.affinity is not Affinity.NO_JOBS and not exempt,
        runtime=runtime,
        grace=_grace(cluster, lease),
        output_limit=settings.output_limit * 2**20,
        report_after=2 * LEASE_SECONDS if prefetched else None if task.confirmed else CONFIRM_SECONDS,
    )


def _grace(cluster: Cluster, lease: Lease) -> float:
    # NodeReleaseTaskTimeout is all the time that a release gets.
    return 0 if lease.task.spec.type is TaskType.NODE_RELEASE else cluster.settings.grace_period


def _retries(lease: Lease) -> dict[int, Retry]:
    automatic, manual = lease.task.ledger.retries, lease.task.subtask_requeues
    retries = {}
    for number in lease.numbers if automatic or manual else ():
        if number in automatic or number in manual:
            retry = automatic.get(number, Retry())
            retries[number] = replace(retry, requeues=retry.requeues + manual.get(number, 0))
    return retries

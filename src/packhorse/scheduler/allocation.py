"""The bookkeeping of cores. Each is free, or idle in one job's holding, or busy with one of that job's leases."""

from collections.abc import Collection

from packhorse.model.records import LEAVING, Stage
from packhorse.model.states import TaskType
from packhorse.scheduler.state import Cluster, Holding, Job, Lease, Node


def grant(cluster: Cluster, job: Job, node: Node, cores: Collection[int]) -> None:
    """Move free cores into the job's holding, where they are idle."""
    holding = job.holdings.get(node.name)
    if holding is None:
        settings = cluster.settings
        gated = job.hook or settings.head_prolog or settings.prolog or settings.scratch
        stage = Stage.WAITING if gated else stage_after_prolog(job)
        holding = Holding(job_id=job.id, node=node.name, cores=set(), stage=stage)
        job.holdings[node.name] = node.holdings[job.id] = holding
        node.reserved_mb += job.spec.node_memory
        if job.spec.exclusive:
            node.sole_job = job
    node.free.difference_update(cores)
    holding.cores.update(cores)
    holding.idle.update(cores)
    if len(holding.cores) > job.allotted.get(node.name, 0):
        job.allotted[node.name], job.allotted_variables = len(holding.cores), None
    job.held += node.count(job.unit, cores)
    node.reserved_mb += node.count(job.unit, cores) * job.spec.process_memory
    save(cluster, job, holding)
    index_node(cluster, node)


def stage_after_prolog(job: Job) -> Stage:
    return Stage.PREPARING if job.chore_task(TaskType.NODE_PREP) else Stage.READY


def owes_epilog(cluster: Cluster, holding: Holding) -> bool:
    return holding.stage is not Stage.WAITING and bool(
        cluster.settings.epilog or (holding.setup and holding.setup.scratch)
    )


def wind_up(cluster: Cluster, job: Job, holding: Holding) -> None:
    """The job has no more to do on the node. It leaves once its runs there have ended, and Epilog has."""
    if holding.leases or holding.hook or owes_epilog(cluster, holding):
        set_stage(cluster, job, holding, Stage.EPILOG)
        cluster.touch(job)
    else:
        drop(cluster, job, holding)


def give_back(cluster: Cluster, job: Job, holding: Holding, cores: Collection[int]) -> None:
    """Free idle cores. The holding ends with its last one."""
    node = cluster.nodes[holding.node]
    if holding.stage not in LEAVING:
        job.held -= node.count(job.unit, cores)
    node.reserved_mb -= node.count(job.unit, cores) * job.spec.process_memory
    node.free.update(cores)
    holding.idle.difference_update(cores)
    holding.cores.difference_update(cores)
    if not holding.cores:
        del job.holdings[node.name], node.holdings[job.id]
        node.reserved_mb -= job.spec.node_memory
        if node.sole_job is job:
            node.sole_job = None
    save(cluster, job, holding)
    index_node(cluster, node)
    cluster.dirty = True


def drop(cluster: Cluster, job: Job, holding: Holding) -> None:
    assert not (holding.leases or holding.chore or holding.hook)
    give_back(cluster, job, holding, list(holding.cores))
    cluster.touch(job)


def set_stage(cluster: Cluster, job: Job, holding: Holding, stage: Stage) -> None:
    if stage in LEAVING and holding.stage not in LEAVING:
        job.held -= cluster.nodes[holding.node].count(job.unit, holding.cores)
    holding.stage = stage
    save(cluster, job, holding)


def occupy(cluster: Cluster, lease: Lease) -> None:
    job = lease.job
    for name, cores in lease.cores.items():
        holding, node = job.holdings[name], cluster.nodes[name]
        holding.idle.difference_update(cores)
        holding.leases[lease.id] = lease
        job.busy += node.count(job.unit, cores)
        if lease.task.spec.runs_alone:
            node.sole_lease = lease
        _index_holding(job, holding)


def vacate(cluster: Cluster, lease: Lease, name: str) -> None:
    """Make the lease's cores on one node idle again."""
    job, cores = lease.job, lease.cores[name]
    holding, node = job.holdings[name], cluster.nodes[name]
    holding.idle.update(cores)
    del holding.leases[lease.id]
    job.busy -= node.count(job.unit, cores)
    if node.sole_lease is lease:
        node.sole_lease = None
    if holding.stage is Stage.EPILOG:
        revisit(cluster, job, holding)
    _index_holding(job, holding)


def save(cluster: Cluster, job: Job, holding: Holding) -> None:
    cluster.changes.holdings[job.id, holding.node] = holding if holding.cores else None
    job.changed_holdings[holding.node] = holding
    _index_holding(job, holding)


def revisit(cluster: Cluster, job: Job, holding: Holding) -> None:
    """Have the next pass see whether the holding can take its next step."""
    job.changed_holdings[holding.node] = holding
    cluster.touch(job)


def availability_changed(cluster: Cluster, node: Node) -> None:
    index_node(cluster, node)
    cluster.node_sizes.clear()
    cluster.dirty = True
    for job_id, holding in node.holdings.items():
        revisit(cluster, cluster.jobs[job_id], holding)


def index_node(cluster: Cluster, node: Node) -> None:
    if node.free and node.usable:
        cluster.open_nodes[node.name] = node
    else:
        cluster.open_nodes.pop(node.name, None)


def _index_holding(job: Job, holding: Holding) -> None:
    if holding.idle and holding.stage not in LEAVING:
        job.idle_holdings[holding.node] = holding
    else:
        job.idle_holdings.pop(holding.node, None)

"""The bookkeeping of slots. Each is free, or idle in one job's holding, or busy with one of that job's leases."""

from collections.abc import Collection

from packhorse.model.records import LEAVING, Stage
from packhorse.model.slots import core_count, width
from packhorse.model.spec.states import Mode, TaskType
from packhorse.scheduler.cluster import Alarm, Cluster
from packhorse.scheduler.resources import accounting, fair_share, limits, resource_pools
from packhorse.scheduler.state import Holding, Job, Lease, Node


def grant(cluster: Cluster, job: Job, node: Node, cores: Collection[int], *, gated: bool = False) -> None:
    """Move free slots into the job's holding, where they are idle. If `gated`, nothing starts there yet."""
    holding = job.holdings.get(node.name)
    if holding is None:
        settings = cluster.settings
        gated = gated or bool(job.hook or settings.head_prolog or settings.prolog or settings.scratch)
        stage = Stage.WAITING if gated else stage_after_prolog(job)
        holding = Holding(job_id=job.id, node=node.name, cores=set(), stage=stage)
        job.holdings[node.name] = node.holdings[job.id] = holding
        node.reserved_mb += job.spec.node_memory
        if job.spec.exclusive:
            node.sole_job = job
    _charge(cluster, job, holding, cores, 1)
    node.free.difference_update(cores)
    holding.cores.update(cores)
    holding.idle.update(cores)
    if width(holding.cores) > job.allotted.get(node.name, 0):
        job.allotted[node.name], job.allotted_variables = width(holding.cores), None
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
    if holding.leases or holding.hook or holding.uses_console or owes_epilog(cluster, holding):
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
    _charge(cluster, job, holding, cores, -1)
    node.free.update(cores)
    holding.idle.difference_update(cores)
    holding.cores.difference_update(cores)
    if not holding.cores:
        del job.holdings[node.name], node.holdings[job.id]
        node.reserved_mb, node.vacated_at = node.reserved_mb - job.spec.node_memory, cluster.now
        if node.sole_job is job:
            node.sole_job = None
        index_job(cluster, job)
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
        holding.leases[lease.id], holding.preempted = lease, False
        lease.units += node.count(job.unit, cores)
        if lease.task.spec.runs_alone:
            node.sole_lease = lease
        _index_holding(job, holding)
    job.busy += lease.units


def vacate(cluster: Cluster, lease: Lease, name: str) -> None:
    """Make the lease's cores on one node idle again."""
    job, cores = lease.job, lease.cores[name]
    holding, node = job.holdings[name], cluster.nodes[name]
    holding.idle.update(cores)
    del holding.leases[lease.id]
    units = node.count(job.unit, cores)
    job.busy, lease.units = job.busy - units, lease.units - units
    if node.sole_lease is lease:
        node.sole_lease = None
    if holding.stage is Stage.EPILOG:
        revisit(cluster, job, holding)
    _index_holding(job, holding)


def save(cluster: Cluster, job: Job, holding: Holding) -> None:
    cluster.changes.holdings[job.id, holding.node] = holding if holding.cores else None
    job.changed_holdings[holding.node] = holding
    _index_holding(job, holding)
    limits.recharge(cluster, job)


def revisit(cluster: Cluster, job: Job, holding: Holding) -> None:
    """Have the next pass see whether the holding can take its next step."""
    job.changed_holdings[holding.node] = holding
    cluster.touch(job)


def availability_changed(cluster: Cluster, node: Node) -> None:
    index_node(cluster, node)
    cluster.node_sizes.clear()
    cluster.known_capacity = cluster.group_sizes = None
    cluster.dirty = True
    for job_id, holding in node.holdings.items():
        revisit(cluster, cluster.jobs[job_id], holding)


def index_node(cluster: Cluster, node: Node) -> None:
    free = node.free if node.usable else ()
    cores = core_count(free) if node.hardware.gpus else len(free)
    gpus = len(free) - cores
    cluster.free_cores += cores - node.offered[0]
    cluster.free_gpus += gpus - node.offered[1]
    cluster.openings[node.offered[0]] -= 1
    cluster.openings[cores] += 1
    node.offered = cores, gpus
    for count, index in ((cores, cluster.open_nodes), (gpus, cluster.open_gpu_nodes)):
        if count:
            index[node.name] = node
        else:
            index.pop(node.name, None)


def index_job(cluster: Cluster, job: Job) -> None:
    priority = job.spec.priority if job.holdings else None
    if priority != job.listed_priority:
        if job.listed_priority is not None:
            del cluster.running[job.listed_priority][job.id]
            if not cluster.running[job.listed_priority]:
                del cluster.running[job.listed_priority]
        if priority is not None:
            cluster.running.setdefault(priority, {})[job.id] = job
        job.listed_priority = priority
    if job.holdings and job.idle_holdings:
        cluster.idlers[job.id] = job
    else:
        cluster.idlers.pop(job.id, None)
    if bool(job.holdings and job.ready) != (job.id in cluster.elastic):
        if cluster.elastic.pop(job.id, None) is None:
            cluster.elastic[job.id] = job
        job.target = 0
        cluster.timers.cancel((Alarm.BALANCE, 0))  # The shares are out of date.
        cluster.dirty |= cluster.settings.mode is Mode.BALANCED


def _charge(cluster: Cluster, job: Job, holding: Holding, slots: Collection[int], sign: int) -> None:
    accounting.accrue(cluster, job, holding)
    if job.spec.exclusive:  # It has all of the node, from its first slot to its last.
        slots = cluster.nodes[holding.node].slots if len(holding.cores) == (0 if sign > 0 else len(slots)) else ()
    fair_share.charge(cluster, job.run_as, sign * len(slots))
    cluster.pool_cores[resource_pools.name_of(job)] += sign * core_count(slots)


def _index_holding(job: Job, holding: Holding) -> None:
    if holding.idle and holding.stage not in LEAVING:
        job.idle_holdings[holding.node] = holding
    else:
        job.idle_holdings.pop(holding.node, None)

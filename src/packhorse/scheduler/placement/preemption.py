"""Who must give way to a waiting job, and how.

`floor` is the one rule. A job gives back idle units down to it as its attempts end, which is graceful preemption.
Immediate preemption also stops attempts. Work only ever gives way to what comes before it, so there are no circles.
"""

from collections.abc import Callable, Collection, Iterator

from msgspec import Struct

from packhorse.model.reasons import EndCause
from packhorse.model.records import LEAVING, Disposition
from packhorse.model.spec.states import JobState, Mode, Preemption, TaskState, TaskType, Unit
from packhorse.model.spec.values import INT32_MAX
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.execution import leases, lifecycle, signals
from packhorse.scheduler.execution.orders import LEASE_SECONDS
from packhorse.scheduler.placement import balance
from packhorse.scheduler.placement.forecast import Forecast
from packhorse.scheduler.placement.ordering import PlacementKey, Round
from packhorse.scheduler.requirements import Need
from packhorse.scheduler.resources import fair_share, resource_pools
from packhorse.scheduler.state import Job, Lease, Node


class Victim(Struct):
    job: Job
    lease: Lease | None
    """None for the whole job."""
    slots: dict[str, Collection[int]]


def manner(cluster: Cluster) -> Preemption:
    settings = cluster.settings
    return settings.balanced_preemption if settings.mode is Mode.BALANCED else settings.preemption


def floor(cluster: Cluster, job: Job, preemptor: Job, key: PlacementKey) -> int:
    """How many units `job` may keep although `preemptor`, whose turn came first, waits for them."""
    least = _floor_by_force(cluster, job, preemptor, key)
    if job.spec.run_until_canceled and manner(cluster) is not Preemption.IMMEDIATE:
        least = max(least, job.minimum)
    settings = cluster.settings
    if not job.spec.preemptable or preemptor.filter.blocks_queue or settings.mode is Mode.BALANCED:
        return least
    if preemptor.spec.priority > job.spec.priority and manner(cluster) is Preemption.NONE:
        return least
    courtesy = job.minimum if settings.shrink else INT32_MAX
    if _is_owed_a_start(cluster, job, preemptor):
        courtesy = 0
    elif preemptor.spec.priority > job.spec.priority and _is_denied_growth(cluster, preemptor):
        courtesy = INT32_MAX
    return min(least, max(courtesy, _pool_floor(cluster, job, preemptor)))


def strike(cluster: Cluster, job: Job, need: Need, key: PlacementKey, allowed: Callable[[Node], bool]) -> bool:
    """Stop as few attempts as will let the job go on. True if it will, by these or by those that are ending already."""
    if job.filter.refused:  # The filter might refuse it again and again.
        return False
    forecast, victims = Forecast(cluster, job, need, allowed), list[Victim]()
    rivals = [(other, other.held - _floor_by_force(cluster, other, job, key)) for other in _rivals(cluster, job, key)]
    candidates = [each for other, excess in rivals for each in _victims(cluster, other, excess, forecast)]
    # Work that would be lost goes last, and otherwise the least important, and of that the least advanced.
    candidates.sort(key=lambda each: (_would_fail(cluster, each), each.job.spec.priority, -_began(each)))
    appetite = min(key.cap, balance.demand(job)) - job.busy if need.total == job.busy + 1 and not need.alone else 0
    if not cluster.settings.grow_by_preemption and cluster.settings.mode is Mode.QUEUED:
        appetite = 0
    if need.selector.claim or (need.takes_gpus and need.unit is not Unit.GPU):  # It goes attempt by attempt.
        appetite = 0
    excess = {other.id: excess - (other.held - _staying(other)) for other, excess in rivals}
    borrowed = {other.id: _borrowed(cluster, other, job) for other, _ in rivals}
    taken = dict.fromkeys(cluster.holders.pool_cores, 0)
    for victim in candidates:
        if forecast.suffices() and forecast.units >= appetite:
            break
        other, size = victim.job, _units(victim)
        enough = excess[other.id] >= size if cluster.settings.mode is Mode.BALANCED else excess[other.id] > 0
        # Rebalancing is no reason to lose work, and nor is growth that the job can do without.
        spared = _would_fail(cluster, victim) and (cluster.settings.mode is Mode.BALANCED or forecast.suffices())
        if enough and not spared and taken[resource_pools.name_of(other)] < borrowed[other.id]:
            excess[other.id] -= size
            taken[resource_pools.name_of(other)] += sum(
                len(cluster.nodes[name].hardware.cores if other.spec.exclusive else slots)
                for name, slots in victim.slots.items()
            )
            victims.append(victim)
            _apply(forecast.free, victim)
    if not forecast.suffices():
        return False
    aim = min(appetite, forecast.units)
    for victim in reversed(victims):
        _apply(forecast.take_back, victim)
        if not forecast.suffices() or forecast.units < aim:
            _apply(forecast.free, victim)
            _stop(cluster, victim, job)
    return True


def yielding(cluster: Cluster, preemptor: Job, key: PlacementKey) -> Iterator[Job]:
    """The jobs that may give the preemptor something at any moment, whatever their run times."""
    yield from (job for job in cluster.holders.growing.values() if floor(cluster, job, preemptor, key) < job.held)
    if manner(cluster) is Preemption.IMMEDIATE:
        rivals = _rivals(cluster, preemptor, key)
        yield from (job for job in rivals if _floor_by_force(cluster, job, preemptor, key) < job.held)


def _floor_by_force(cluster: Cluster, job: Job, preemptor: Job, key: PlacementKey) -> int:
    if not job.spec.preemptable or preemptor.filter.blocks_queue or manner(cluster) is Preemption.NONE:
        return INT32_MAX
    protected = _pool_floor(cluster, job, preemptor)
    if not key.borrows and resource_pools.name_of(job) != resource_pools.name_of(preemptor):
        return protected
    if cluster.settings.mode is Mode.BALANCED:
        # A job with no work waiting has no target. Stopping an attempt would give it one, and with that the unit back.
        share = job.target if job.id in cluster.holders.growing else job.busy
        shares = {Round.MINIMUM: job.minimum, Round.SHARE: max(job.minimum, share), Round.REST: INT32_MAX}
        return max(protected, shares[key.round])
    outranked = preemptor.spec.priority > job.spec.priority and not _is_denied_growth(cluster, preemptor)
    return protected if outranked else INT32_MAX


def _pool_floor(cluster: Cluster, job: Job, preemptor: Job) -> int:
    """What a pool is sure of is safe from other pools."""
    return max(0, job.held + resource_pools.unused(cluster, job)) if _guarantee_against(cluster, job, preemptor) else 0


def _borrowed(cluster: Cluster, job: Job, preemptor: Job) -> int:
    """The cores that the preemptor may take from all jobs of this one's pool together."""
    guarantee = _guarantee_against(cluster, job, preemptor)
    return cluster.holders.pool_cores[resource_pools.name_of(job)] - guarantee if guarantee else INT32_MAX


def _guarantee_against(cluster: Cluster, job: Job, preemptor: Job) -> int:
    pool = resource_pools.name_of(job)
    is_rival = cluster.settings.pools_enabled and pool != resource_pools.name_of(preemptor)
    return resource_pools.guarantee(cluster, pool) if is_rival else 0


def _is_denied_growth(cluster: Cluster, preemptor: Job) -> bool:
    return preemptor.held >= preemptor.minimum and not cluster.settings.grow_by_preemption


def _is_owed_a_start(cluster: Cluster, job: Job, preemptor: Job) -> bool:
    """Under fair share a job gives up even its minimum for another user's that cannot start otherwise."""
    if not cluster.settings.fair_share or preemptor.run_as == job.run_as or job.spec.run_until_canceled:
        return False
    lead = fair_share.use(cluster, job.run_as) - fair_share.use(cluster, preemptor.run_as)
    due = preemptor.start_time is None or lead > fair_share.HORIZON_SECONDS
    return due and preemptor.state is JobState.QUEUED and preemptor.spec.priority == job.spec.priority


def _rivals(cluster: Cluster, job: Job, key: PlacementKey) -> Iterator[Job]:
    by_priority_only = key.borrows and cluster.settings.mode is Mode.QUEUED
    for priority, jobs in cluster.holders.by_priority.items():
        if priority < job.spec.priority or not by_priority_only:
            yield from (other for other in jobs.values() if other is not job)


def _victims(cluster: Cluster, job: Job, excess: int, forecast: Forecast) -> Iterator[Victim]:
    """What could be stopped. What is on its way out anyway is entered in the forecast instead."""
    whole = not cluster.settings.preempt_tasks and cluster.settings.mode is Mode.QUEUED
    will_stop = job.ending and job.ending.pending and not job.ending.graceful
    leaving = will_stop or (job.ending and all(lease.disposition_of(0) for lease in job.leases.values()))
    for name, allocation in job.allocations.items():
        if leaving or allocation.stage in LEAVING or (excess > 0 and not whole):
            forecast.free(job, name, allocation.slots if leaving or allocation.stage in LEAVING else allocation.idle)
    if leaving or excess <= 0:
        return
    if whole:
        if any(map(forecast.is_of_use, job.allocations)) and not job.ending:
            yield Victim(job, None, {name: allocation.slots for name, allocation in job.allocations.items()})
        return
    for lease in job.leases.values():
        victim = Victim(job, lease, dict(lease.slots))
        if lease.ahead or lease.task.spec.type.per_node or not any(map(forecast.is_of_use, lease.slots)):
            continue
        if any(job.allocations[name].node_task for name in lease.slots):  # Node Preparation must end first.
            continue
        if _is_ending(lease):
            _apply(forecast.free, victim)
        else:
            yield victim


def _is_ending(lease: Lease) -> bool:
    """A lease of several attempts, or a line of leases, is as good as over: it holds about a tenth of a second."""
    return bool(lease.disposition_of(0) or lease.behind) or (
        len(lease.numbers) > 1 and lease.task.mean_seconds < LEASE_SECONDS
    )


def _staying(job: Job) -> int:
    """The units of the job's attempts that have not been told to end."""
    ending = (lease for lease in job.leases.values() if _is_ending(lease) and not lease.task.spec.type.per_node)
    return job.busy - sum(lease.units for lease in ending)


def _units(victim: Victim) -> int:
    return victim.lease.units if victim.lease else victim.job.held


def _began(victim: Victim) -> float:
    return (victim.lease.start_time or INT32_MAX**2) if victim.lease else victim.job.running_since or 0


def _would_fail(cluster: Cluster, victim: Victim) -> bool:
    job, settings = victim.job, cluster.settings
    stopped = [victim.lease] if victim.lease else job.leases.values()
    if any(each.sent and not (each.task.spec.is_rerunnable or each.task.spec.type.per_resource) for each in stopped):
        return True
    if victim.lease is None:
        return job.spec.fail_on_task_failure or job.fault_count >= settings.job_retry_count
    if not victim.lease.sent or victim.lease.task.spec.type is TaskType.SERVICE:
        return False
    retry = victim.lease.task.ledger.retries.get(victim.lease.numbers[0])
    return job.spec.fail_on_task_failure or (retry.faults if retry else 0) >= settings.task_retry_count


def _apply(change: Callable[[Job, str, Collection[int]], None], victim: Victim) -> None:
    for name, slots in victim.slots.items():
        change(victim.job, name, slots)


def _stop(cluster: Cluster, victim: Victim, preemptor: Job) -> None:
    job, message = victim.job, f"It was preempted by job {preemptor.id}."
    if job.preempted_by != preemptor.id:
        cluster.note(job, f"Job is being Preempted by job {preemptor.id}")
    job.preempted_by = preemptor.id
    for name in victim.slots:
        job.allocations[name].preempted = True
    signals.warn(cluster, job, [victim.lease] if victim.lease else signals.under_way(job))
    if victim.lease:
        leases.stop(cluster, victim.lease, Disposition(TaskState.QUEUED, message, EndCause.PREEMPTION, faults=1))
        return
    job.fault_count += 1
    if job.spec.fail_on_task_failure:
        message += " A job with FailOnTaskFailure is not retried."
        lifecycle.end(cluster, job, JobState.FAILED, EndCause.PREEMPTION, message)
    elif job.fault_count > cluster.settings.job_retry_count:
        lifecycle.end(cluster, job, JobState.FAILED, EndCause.PREEMPTION, f"{message} JobRetryCount is used up.")
    else:
        lifecycle.interrupt(cluster, job, Disposition(TaskState.QUEUED, message, EndCause.PREEMPTION, requeues=1))

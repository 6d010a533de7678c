"""A run that was killed for its memory is repeated with twice as much, up to its job's MemoryCeiling."""

from collections.abc import Iterator
from itertools import islice
from operator import attrgetter

from msgspec.structs import replace

from packhorse.model.protocol.messages import AttemptResult, Outcome
from packhorse.model.reasons import Cap, EndCause
from packhorse.model.records import SubtaskRecord
from packhorse.model.spec.states import TaskState, TaskType
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.execution import platforms
from packhorse.scheduler.resources import claims, feasibility, quotas
from packhorse.scheduler.state import Lease


def reconsider(cluster: Cluster, lease: Lease, result: AttemptResult, record: SubtaskRecord) -> None:
    """Queue the run again if it lacked memory and could have more. Otherwise its message says why it cannot."""
    job, task, disposition = lease.job, lease.task, lease.disposition_of(result.number)
    is_wanted = task.default_state is TaskState.QUEUED and not (disposition and disposition.state.ended)
    if not (_lacked_memory(lease, result, record) and is_wanted):
        return
    if not task.spec.is_rerunnable:
        record.error_message += " The task is not rerunnable, so it cannot have more."
        return
    had = claims.first_memory_mb(job.spec, task.spec) + lease.extra_mb(lease.node)
    most, bound = min(_bounds(cluster, lease), key=lambda each: each[0])
    if most > had:
        record.state, record.end_cause, record.grown_mb = TaskState.QUEUED, EndCause.OUT_OF_MEMORY, min(2 * had, most)
        record.failures = task.ledger.retries[result.number].failures if result.number in task.ledger.retries else 0
        record.requeues += 1
        record.error_message += f" It runs again with {record.grown_mb:,} MB."
    elif record.state is TaskState.FAILED:
        remark = f" It cannot have more, as {bound} is {most:,} MB."
        record.error_message += remark
        record.symptom = record.symptom and record.symptom + remark


def _lacked_memory(lease: Lease, result: AttemptResult, record: SubtaskRecord) -> bool:
    """A script whose step is killed lives on, and then fails by itself."""
    by_step = lease.task.mishap is EndCause.OUT_OF_MEMORY and lease.steps and lease.task.spec.type is TaskType.BASIC
    return result.outcome is Outcome.OUT_OF_MEMORY or bool(by_step and record.end_cause is EndCause.EXIT_CODE)


def _bounds(cluster: Cluster, lease: Lease) -> Iterator[tuple[int, str]]:
    """Beyond any of these, the run would wait for ever."""
    job, nodes = lease.job, len(lease.slots)
    yield job.spec.memory_ceiling, "its ceiling"
    yield min(islice(_node_sizes(cluster, lease), nodes), default=0), "the largest node that it may use"
    for subject, cap, total in quotas.caps_on(cluster, job.spec, job.run_as):
        if cap is Cap.MEMORY:
            yield total // nodes, f"the quota of {subject}"


def _node_sizes(cluster: Cluster, lease: Lease) -> Iterator[int]:
    """The largest first, so that few nodes need be judged. A sweep may have a kill on every core at once."""
    job, spec = lease.job, lease.task.spec
    choices = [replace(selector, only=None, user=job.run_as) for selector in platforms.choices(cluster, job)]
    needs = [feasibility.need_for(job.spec, spec, selector, job.unit, 1) for selector in choices]
    reserved = cluster.reservations.get(job.spec.reservation)
    units = cluster.nodes[lease.node].count(job.unit, lease.slots[lease.node]) if len(lease.slots) > 1 else None
    # The rest of the job's minimum must fit beside the run, if it cannot be elsewhere or is never given back.
    rest = max(0, job.minimum - spec.unit_range[0]) if job.spec.single_node or job.spec.run_until_canceled else 0
    least = job.minimum if job.spec.single_node else units or spec.unit_range[0]
    known = *cluster.nodes.values(), *(pool.sample for pool in cluster.node_pools.values())
    for node in sorted(known, key=attrgetter("hardware.memory_mb"), reverse=True):
        if (reserved and node.name not in reserved.nodes) or (spec.required_nodes and node.name not in lease.slots):
            continue
        sizes = (need.selector.size(node, job.unit) for need in needs if not need.selector.why_not(node))
        if max(sizes, default=0) >= least:
            yield node.hardware.memory_mb - rest * job.spec.process_memory

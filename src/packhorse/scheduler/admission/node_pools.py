"""Nodes that are borrowed: each serves one account, and has an end time. More may come while jobs wait.

A node stops taking work a little before its end, so that its tasks can be ended and Node Release can run. The time
that it has left is worked out at a review every few seconds, not at each use, so caches hold until the next review.
"""

import math

from msgspec.structs import replace

from packhorse.model.protocol.messages import Core, Gpu, Hardware
from packhorse.model.reasons import EndCause
from packhorse.model.records import Verdict
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.model.spec.states import TaskState, TaskType, Unit
from packhorse.model.spec.values import INT32_MAX
from packhorse.model.supplies import Shape, Supply
from packhorse.scheduler.cluster import Alarm, Cluster
from packhorse.scheduler.execution import leases
from packhorse.scheduler.requirements import Selector
from packhorse.scheduler.resources import allocation
from packhorse.scheduler.state import Job, Node, Source

REVIEW_SECONDS = 5
_START_SECONDS = 30
"""What a node may have used of its time before it joins."""
_SLACK_SECONDS = 5
_UNKNOWN_CORES = 4096
"""Until a node has come, any job may fit on one."""


def put(cluster: Cluster, supply: Supply) -> None:
    old = cluster.sources.get(supply.name)
    cluster.changes.supplies[supply.name] = supply = replace(supply, seen=old.supply.seen if old else None)
    attach(cluster, supply)
    if not old:
        _reconsider(cluster)


def remove(cluster: Cluster, name: str) -> None:
    if cluster.sources.pop(name, None):
        cluster.changes.supplies[name] = None
        _reconsider(cluster)


def attach(cluster: Cluster, supply: Supply) -> None:
    shape, old = supply.seen or supply.promised, cluster.sources.get(supply.name)
    if old and shape == (old.supply.seen or old.supply.promised):
        hardware = old.sample.hardware
    else:
        count = shape.cores or _UNKNOWN_CORES
        cores = tuple(Core(index, index * (shape.sockets or count) // count, ()) for index in range(count))
        hardware = Hardware(cores, shape.memory_mb or INT32_MAX, tuple(Gpu(str(gpu)) for gpu in range(shape.gpus)))
    sample = Node(name="", hardware=hardware, records="", groups=list(supply.groups), user=supply.user)
    cluster.sources[supply.name] = Source(supply, sample, frozenset(supply.nodes), old.status if old else "")
    _time_sample(cluster, cluster.sources[supply.name])
    if (Alarm.SUPPLY, 0) not in cluster.timers:
        cluster.timers.set((Alarm.SUPPLY, 0), cluster.now)


def recall(cluster: Cluster, supply: Supply) -> None:
    """After a restart."""
    attach(cluster, supply)
    for node in present(cluster, cluster.sources[supply.name]):
        node.source, node.user, node.vacated_at = supply.name, supply.user, cluster.now
        _time(cluster, node)


def welcome(cluster: Cluster, node: Node) -> None:
    """The terms come from the head's own list, since whoever holds a node's credential can say anything."""
    source = next((source for source in cluster.sources.values() if node.name in source.names), None)
    if source is None:
        return
    supply, hardware = source.supply, node.hardware
    if not node.source:
        node.source, node.user, node.groups, node.remote = supply.name, supply.user, list(supply.groups), True
        node.vacated_at = cluster.now
    _time(cluster, node)
    shape = Shape(len(hardware.cores), hardware.memory_mb, len(hardware.gpus), len(node.units(Unit.SOCKET)))
    if supply.seen is None or _bulk(shape) > _bulk(supply.seen):
        cluster.changes.supplies[supply.name] = supply = replace(supply, seen=shape)
        attach(cluster, supply)


def review(cluster: Cluster) -> None:
    cluster.reviewed_at = cluster.now
    for source in cluster.sources.values():
        _time_sample(cluster, source)
        for node in present(cluster, source):
            _time(cluster, node)
            if node.seconds_left <= 0:
                _clear(cluster, node, source.supply)
            cluster.node_sizes.clear()
            cluster.dirty = True
    if cluster.sources:
        cluster.timers.set((Alarm.SUPPLY, 0), cluster.now + REVIEW_SECONDS)


def for_run(cluster: Cluster, job: Job, spec: JobSpec, task: TaskSpec, selector: Selector) -> Selector:
    """Keep a run off the nodes that will not outlast its limit. A job's own says nothing of one among many runs."""
    limits = [task.runtime] if task.runtime else []
    if spec.runtime and (limits or task.type is TaskType.BASIC):
        used = 0 if job.running_since is None else max(0, cluster.reviewed_at - job.started_at)
        limits.append(max(0, spec.runtime - used))
    return replace(selector, seconds=min(limits)) if limits else selector


def explain(cluster: Cluster, seconds: float) -> str:
    """For a run with this limit: the supplies whose nodes never last so long."""
    longest = {name: max(0, math.ceil(source.sample.seconds_left) - 1) for name, source in cluster.sources.items()}
    return "".join(f" A run in pool {name} can last {most:,} s." for name, most in longest.items() if seconds > most)


def present(cluster: Cluster, source: Source) -> list[Node]:
    return list(filter(None, map(cluster.nodes.get, source.supply.nodes)))


def foreseeable(cluster: Cluster) -> list[Node]:
    """The cluster's own nodes, and as many new ones as its supplies can bring."""
    nodes = [node for node in cluster.nodes.values() if not node.source]
    for source in cluster.sources.values():
        nodes += [source.sample] * max(1, source.supply.most)  # One that is held at none may be let grow again.
    return nodes


def _time(cluster: Cluster, node: Node) -> None:
    end_time, supply = node.hardware.end_time, cluster.sources[node.source].supply
    node.seconds_left = math.inf if end_time is None else end_time - cluster.wall - _notice(cluster, supply)


def _time_sample(cluster: Cluster, source: Source) -> None:
    seconds = source.supply.seconds
    source.sample.seconds_left = seconds - _notice(cluster, source.supply) - min(_START_SECONDS, seconds / 8)


def _notice(cluster: Cluster, supply: Supply) -> float:
    leaving = cluster.settings.grace_period + cluster.settings.release_timeout + _SLACK_SECONDS
    return min(leaving, supply.seconds / 2) + REVIEW_SECONDS


def _clear(cluster: Cluster, node: Node, supply: Supply) -> None:
    """A run that had less than half of a node's life is not to blame: it may just have come from another."""
    reason = f"The allocation of {node.name} reached its time limit."
    for job_id, holding in list(node.holdings.items()):
        for lease in [lease for lease in holding.leases.values() if not lease.verdict_on(0)]:
            too_long = lease.sent and cluster.wall - lease.start_time >= (supply.seconds - _notice(cluster, supply)) / 2
            verdict = Verdict(TaskState.QUEUED, reason, EndCause.NODE_WITHDRAWN, int(too_long), int(not too_long))
            leases.stop(cluster, lease, verdict)
        allocation.revisit(cluster, cluster.jobs[job_id], holding)


def _bulk(shape: Shape) -> tuple[int, int, int]:
    return shape.gpus, shape.cores or 0, shape.memory_mb or 0


def _reconsider(cluster: Cluster) -> None:
    """What a job asks of nodes is put differently while there are supplies."""
    for job in cluster.jobs.values():
        if job.submitted:
            cluster.touch(job)

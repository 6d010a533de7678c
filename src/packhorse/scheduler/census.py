"""Counts and finds nodes. Each answer is one cheap pass over them, and only a page of them is ever described."""

from collections import Counter
from functools import lru_cache

from packhorse.model.hostlists import natural_order
from packhorse.model.slots import core_count
from packhorse.model.states import NodeState
from packhorse.model.summaries import Census, FoundNodes
from packhorse.scheduler import events, node_requests
from packhorse.scheduler.state import Cluster


def take(cluster: Cluster, _: events.TakeCensus) -> Census:
    states = {node.name: node_requests.state_of(node) for node in node_requests.maybe_unwell(cluster)}
    counts = Counter(states.values())
    counts[NodeState.ONLINE] += len(cluster.nodes) - len(states)
    absent = {name for name, state in states.items() if state not in (NodeState.ONLINE, NodeState.DRAINING)}
    serving = [node for name, node in cluster.nodes.items() if name not in absent]
    with_gpus = [node for node in serving if node.hardware.gpus]
    cores, gpus = sum([len(node.hardware.cores) for node in serving]), sum(len(n.hardware.gpus) for n in with_gpus)
    free_gpus = sum(len(node.free) - core_count(node.free) for node in with_gpus)
    free_cores = sum([len(node.free) for node in serving]) - free_gpus
    return Census(
        nodes={state: counts[state] for state in NodeState},
        cores=cores,
        busy_cores=cores - free_cores,
        gpus=gpus,
        busy_gpus=gpus - free_gpus,
        last_job_id=cluster.last_job_id,
    )


def count_groups(cluster: Cluster, _: events.CountGroups) -> dict[str, int]:
    if cluster.group_sizes is None:
        counts = Counter(group for node in cluster.nodes.values() for group in node.all_groups)
        cluster.group_sizes = {group: counts[group] for group in sorted(counts, key=str.lower)}
    return dict(cluster.group_sizes)


def search(cluster: Cluster, event: events.SearchNodes) -> FoundNodes:
    wanted, names = event.search, _in_order(tuple(cluster.nodes))
    if part := wanted.name.strip().lower():
        names = [name for name in names if part in name]
    if wanted.state:
        states = {node.name: node_requests.state_of(node) for node in node_requests.maybe_unwell(cluster)}
        online = NodeState.ONLINE
        names = [name for name in names if states.get(name, online) in wanted.state]
    if wanted.group:
        names = [name for name in names if cluster.nodes[name].is_in(wanted.group)]
    page = names[wanted.offset : wanted.offset + wanted.limit]
    return FoundNodes([node_requests.info_of(cluster.nodes[name]) for name in page], len(names))


@lru_cache(maxsize=1)
def _in_order(names: tuple[str, ...]) -> list[str]:
    return sorted(names, key=natural_order)

"""What nodes declare that attempts may claim, and what a task's next attempt claims."""

from msgspec.structs import replace

from packhorse.model.claims import Claim
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.requirements import Selector
from packhorse.scheduler.state import Job, Node, Task


def declare(cluster: Cluster, node: Node) -> None:
    """After a change to the parameters or to the node's groups. What the cluster has, any one node could use."""
    settings = cluster.settings
    node.stock = {name.lower(): total for name, total in settings.licenses.items()} | resources_of(cluster, node)
    node.mixes_users = settings.share_gpus_between_users


def resources_of(cluster: Cluster, node: Node) -> dict[str, int]:
    """An entry for the node overrides one for a group, and that one for all nodes."""
    entries = [(*key.rpartition("/")[::2], total) for key, total in cluster.settings.node_resources.items()]
    entries.sort(key=lambda entry: (entry[0] == node.name, bool(entry[0])))
    return {name: total for where, name, total in entries if where in ("", node.name) or node.is_in(where)}


def first_memory_mb(spec: JobSpec, task: TaskSpec) -> int:
    """What a run has on a node before it has grown."""
    return spec.node_memory + spec.process_memory * task.unit_range[0]


def extra_memory_mb(job: Job, task: Task, number: int) -> int:
    """The job's request may have changed since the sub-task was killed."""
    retry = task.ledger.retries.get(number)
    grown = min(retry.grown_mb, job.spec.memory_ceiling) if retry else 0
    return max(0, grown - first_memory_mb(job.spec, task.spec))


def for_next_attempt(job: Job, task: Task, selector: Selector) -> Selector:
    if not (task.ledger.retries and task.ledger.pending):
        return selector
    if not (extra := extra_memory_mb(job, task, task.ledger.pending.first())):
        return selector
    claim = replace(selector.claim or Claim(), memory_mb=extra)
    return replace(selector, claim=claim, mb_per_node=selector.mb_per_node + extra)

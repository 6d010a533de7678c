"""A step runs a command on another node of a running task, as MPI's launchers need.

To the node it is one more lease, so it survives a restart of either end. It uses its parent's cores, and ends with it.
"""

from packhorse.model.api import Receipt
from packhorse.model.errors import InvalidRequest, WrongState
from packhorse.model.messages import Outcome, Report, Result, StepCommand, Stop
from packhorse.scheduler import allocation, events
from packhorse.scheduler.orders import step_order
from packhorse.scheduler.state import Cluster, Lease, Step

MAX_STEPS_PER_NODE = 256
"""For each node of a run, the most steps that may run at once, and the most ended ones whose results are kept."""


def start(cluster: Cluster, event: events.StartStep) -> Receipt:
    job, request = cluster.job(event.job_id), event.step
    parent, name = job.leases.get(request.attempt.rpartition(".")[0]), request.node.lower()
    if parent is None or not parent.sent or parent.verdict_on(parent.numbers[0]):
        raise WrongState(f"The run {request.attempt} of job {job.id} has ended or is being stopped.")
    if name not in parent.cores or len(parent.cores) == 1:
        raise InvalidRequest(f"{name} is not another node of this task, which has {', '.join(parent.cores)}.")
    node = cluster.nodes[name]
    if sum(step.parent is parent for step in node.steps.values()) >= MAX_STEPS_PER_NODE:
        raise InvalidRequest(f"A task can run at most {MAX_STEPS_PER_NODE} steps on one node at a time.")
    if len(parent.steps) >= 2 * MAX_STEPS_PER_NODE * len(parent.cores):
        oldest = next(step for step in parent.steps.values() if step.result)
        del parent.steps[oldest.id]
        cluster.changes.steps[oldest.id] = None
    cluster.leases_opened += 1
    step = Step(
        id=f"{cluster.epoch}-{cluster.leases_opened}",
        job_id=job.id,
        lease=parent.id,
        node=name,
        command=StepCommand(request.command, request.limits),
        parent=parent,
    )
    attach(cluster, step)
    cluster.changes.steps[step.id] = step
    cluster.send(name, step_order(cluster, step))
    return Receipt(job.id, step_id=step.id)


def attach(cluster: Cluster, step: Step) -> None:
    step.parent.steps[step.id] = step
    if step.result is None:
        cluster.nodes[step.node].steps[step.id] = step


def take_report(cluster: Cluster, step: Step, report: Report) -> None:
    if report.ended:
        step.result = report.results[0] if report.results else Result(0, Outcome.LOST, message="it was lost.")
        del cluster.nodes[step.node].steps[step.id]
        cluster.changes.steps[step.id] = step


def stop_with(cluster: Cluster, parent: Lease) -> None:
    for step in parent.steps.values():
        if step.result is None:
            cluster.send(step.node, step_order(cluster, step))


def end_with(cluster: Cluster, parent: Lease) -> None:
    """A step that outlasts its parent becomes a stray, so its node takes no work until it has been killed."""
    for step in parent.steps.values():
        cluster.changes.steps[step.id] = None
        if step.result is None:
            node = cluster.nodes[step.node]
            del node.steps[step.id]
            node.strays.add(step.id)
            allocation.availability_changed(cluster, node)
            cluster.send(node.name, Stop(step.id, None, 0))

"""A step runs a command on a node of a running task, as `srun` and MPI's launchers need.

To the node it is one more lease, so it survives a restart of either end. It uses its parent's cores, and ends with it.
"""

from itertools import islice

from msgspec.structs import replace

from packhorse.model.api import Program, Receipt
from packhorse.model.errors import InvalidRequest, WrongState
from packhorse.model.messages import Outcome, Report, Result, StepCommand, Stop
from packhorse.model.records import Stage
from packhorse.scheduler import allocation, desktops, events
from packhorse.scheduler.orders import step_halt, step_order
from packhorse.scheduler.state import Cluster, Launch, Lease, Step

MAX_STEPS_PER_NODE = 256
"""For each node of a run, the most steps that may run at once, and the most ended ones whose results are kept."""


def start(cluster: Cluster, event: events.StartStep) -> Receipt:
    job, request = cluster.job(event.job_id), event.step
    parent, name = job.leases.get(request.attempt.rpartition(".")[0]), request.node.lower()
    if parent is None or not accepts_steps(parent):
        raise WrongState(f"The run {request.attempt} of job {job.id} has ended or is being stopped.")
    if name not in parent.cores or len(parent.cores) == 1:
        raise InvalidRequest(f"{name} is not another node of this task, which has {', '.join(parent.cores)}.")
    node = cluster.nodes[name]
    if sum(step.parent is parent for step in node.steps.values()) >= MAX_STEPS_PER_NODE:
        raise InvalidRequest(f"A task can run at most {MAX_STEPS_PER_NODE} steps on one node at a time.")
    if len(parent.steps) >= 2 * MAX_STEPS_PER_NODE * len(parent.cores):
        for oldest in list(islice((step for step in parent.steps.values() if step.result and step.launch is None), 1)):
            forget(cluster, oldest)
    return Receipt(job.id, step_id=begin(cluster, parent, name, StepCommand(request.command or ":", request.limits)).id)


def begin(
    cluster: Cluster, parent: Lease, node: str, command: StepCommand, launch: int | None = None, rank: int = 0
) -> Step:
    step = Step(
        id=cluster.new_id(),
        job_id=parent.job_id,
        lease=parent.id,
        node=node,
        command=command,
        launch=launch,
        rank=rank,
        parent=parent,
    )
    attach(cluster, step)
    cluster.changes.steps[step.id] = step
    send(cluster, step)
    return step


def accepts_steps(lease: Lease) -> bool:
    return lease.sent and not lease.last_report and not lease.verdict_on(lease.numbers[0])


def attach(cluster: Cluster, step: Step) -> None:
    parent = step.parent
    parent.steps[step.id] = step
    if step.result is None:
        cluster.nodes[step.node].steps[step.id] = parent.live_steps[step.id] = step
    if step.launch is not None:
        parent.launches[step.launch].steps[step.rank] = step
        parent.launches[step.launch].running += step.result is None


def send(cluster: Cluster, step: Step) -> None:
    """A step that comes before the job's Prolog on its node sets that off, and is sent after it."""
    job = step.parent.job
    holding = job.holdings.get(step.node)
    if holding and holding.stage is not Stage.READY and not step_halt(step):
        allocation.revisit(cluster, job, holding)
    else:
        if not step_halt(step):
            desktops.open_console(cluster, job, step.parent.task, step.node)
        cluster.send(step.node, step_order(cluster, step))


def end(cluster: Cluster, step: Step, report: Report) -> None:
    parent, job = step.parent, step.parent.job
    unknown = Result(0, Outcome.STOPPED) if step_halt(step) else Result(0, Outcome.LOST, message="it was lost.")
    result = report.results[0] if report.results else unknown
    step.result = replace(result, scripts=())
    del cluster.nodes[step.node].steps[step.id], parent.live_steps[step.id]
    cluster.changes.steps[step.id] = step
    subject = "a step" if step.launch is None else f"task {step.rank} of step {step.launch}"
    cluster.note_scripts(job.id, result.scripts, f"for {subject} on {step.node}")
    if step.launch is not None:
        parent.launches[step.launch].running -= 1
        slim_if_ended(cluster, parent.launches[step.launch])
    if result.wait_status > job.step_status and result.outcome is not Outcome.STOPPED:
        job.step_status = result.wait_status
        cluster.save_job(job)


def slim_if_ended(cluster: Cluster, launch: Launch) -> None:
    """Many ended launches are kept, and nobody asks again what they ran."""
    if launch.ended:
        launch.program = Program(arguments=[""])
        cluster.changes.launches[launch.job_id, launch.number] = launch


def forget(cluster: Cluster, step: Step) -> None:
    del step.parent.steps[step.id]
    cluster.changes.steps[step.id] = None


def stop_with(cluster: Cluster, parent: Lease) -> None:
    for step in parent.live_steps.values():
        send(cluster, step)


def end_with(cluster: Cluster, parent: Lease) -> None:
    """A step whose parent was lost becomes a stray, so its node takes no work until it has been killed."""
    cluster.changes.steps.update(dict.fromkeys(parent.steps))
    cluster.changes.launches.update(((parent.job_id, number), None) for number in parent.launches)
    for step in parent.live_steps.values():
        node = cluster.nodes[step.node]
        del node.steps[step.id]
        node.strays.add(step.id)
        allocation.availability_changed(cluster, node)
        cluster.send(node.name, Stop(step.id, None, 0))

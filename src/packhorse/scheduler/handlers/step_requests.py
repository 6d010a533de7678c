"""What clients ask about steps, and where a new step's ranks go."""

from collections import Counter
from itertools import islice, zip_longest

import msgspec

from packhorse.model.api import NewStep, Program, RankInfo, Receipt, StepInfo
from packhorse.model.errors import InvalidRequest, NotFound, WrongState
from packhorse.model.hostlists import fold
from packhorse.model.records import StreamMode
from packhorse.model.slots import gpus_in, width
from packhorse.model.spec.checks import check_layout, check_variables
from packhorse.model.spec.desktops import CREATE_CONSOLE, wishes
from packhorse.model.spec.values import MAX_STEP_TASKS, Layout
from packhorse.scheduler import events
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.execution import desktops, slurm_env, steps
from packhorse.scheduler.resources import feasibility
from packhorse.scheduler.state import Job, Lease, Step, StepShare

MAX_PROGRAM_BYTES = 2 * 2**20
MAX_OVERLAPPING = 256
MAX_STEPS_PER_NODE = 256
"""For each node of an attempt, how many ranks may be running when a remote shell is asked for."""


def create(cluster: Cluster, event: events.CreateStep) -> Receipt:
    """The step is started later, because SrunProlog runs in between and must know its number."""
    job, request = cluster.job(event.job_id), event.step
    check_variables(request.program.env)
    _check_size(request.program)
    parent = sole_lease(job)
    if parent is None:
        raise WrongState(f"Job {job.id} is {job.state}, and a step needs it to be running exactly one task.")
    wants_console = any(wish.creates for wish in wishes(request.program.env))
    if wants_console and not desktops.creates_console(cluster, job, parent.task):
        raise InvalidRequest(f"{CREATE_CONSOLE} must be set for the whole job, and not for one step.")
    cores = _usable_cores(parent, request)
    layouts = _layouts(job, request, len(cores))
    if not _place(layouts, cores):
        raise InvalidRequest(f"Job {job.id} holds too few cores or nodes for {feasibility.describe(layouts[-1])}.")
    gpus = {name: gpus_in(parent.slots[name]) for name in cores}
    if not _place_with_gpus(layouts, cores, gpus, request):
        raise InvalidRequest(f"Job {job.id} holds too few GPUs on the nodes that this step could use.")
    live = [step for step in parent.live_steps.values() if step.attached]
    if not request.overlap:
        for step in (step for step in live if step.cores_per_task):
            cores.subtract({name: count * step.cores_per_task for name, count in Counter(step.places).items()})
            for name in step.gpus.keys() & gpus.keys():
                gpus[name] = [gpu for gpu in gpus[name] if gpu not in step.gpus[name]]
    placed = _place_with_gpus(layouts, +cores, gpus, request)
    if not placed or (request.overlap and sum(not step.cores_per_task for step in live) >= MAX_OVERLAPPING):
        return Receipt(notes=[f"Other steps of job {job.id} are using its cores or GPUs."])
    places, dealt = placed

    step = Step(
        job_id=job.id,
        id=str(job.step_count),
        lease=parent.id,
        streams=StreamMode.ATTACHED,
        program=request.program,
        places=places,
        cores_per_task=0 if request.overlap else layouts[0].cores_per_task,
        gpus=dealt,
        parent=parent,
    )
    job.step_count += 1
    cluster.save_job(job)
    steps.add(cluster, step)
    return Receipt(job.id, step_id=step.id)


def start(cluster: Cluster, event: events.StartStep) -> Receipt:
    step = find(cluster, event.job_id, event.step_id)
    if step.stop_request or not _accepts_steps(step.parent):
        raise WrongState(f"Step {step.job_id}.{step.id} or its job has been stopped.")
    if not step.ranks:
        steps.start(cluster, step)
    return Receipt(step.job_id)


def start_remote_shell(cluster: Cluster, event: events.StartRemoteShell) -> Receipt:
    job, request = cluster.job(event.job_id), event.shell
    parent, name = job.leases.get(request.attempt.rpartition(".")[0]), request.node.lower()
    if parent is None or not _accepts_steps(parent):
        raise WrongState(f"The run {request.attempt} of job {job.id} has ended or is being stopped.")
    if name not in parent.slots or len(parent.slots) == 1:
        raise InvalidRequest(f"{name} is not another node of this task, which has {', '.join(parent.slots)}.")
    there = cluster.nodes[name].work.values()
    if sum(isinstance(work, StepShare) and work.step.parent is parent for work in there) >= MAX_STEPS_PER_NODE:
        raise InvalidRequest(f"A task can run at most {MAX_STEPS_PER_NODE} steps on one node at a time.")
    program = Program(arguments=[request.command or ":"], env=dict(request.env), limits=request.limits)
    _check_size(program)
    step = Step(
        job_id=job.id,
        id=cluster.new_id(),
        lease=parent.id,
        streams=StreamMode.CAPTURED,
        program=program,
        places=[name],
        parent=parent,
    )
    steps.add(cluster, step)
    steps.start(cluster, step)
    return Receipt(job.id, step_id=step.id)


def cancel(cluster: Cluster, event: events.CancelStep) -> Receipt:
    steps.stop(cluster, find(cluster, event.job_id, event.step_id), force=event.force)
    return Receipt(event.job_id)


def describe(cluster: Cluster, job_id: int, step_id: str) -> StepInfo:
    step = find(cluster, job_id, step_id)
    tasks = [RankInfo(node) for node in step.places]
    for rank in step.ranks:
        if result := rank.result:
            node = step.places[rank.number]
            tasks[rank.number] = RankInfo(node, True, result.exit_code, result.signal, result.message)
    info = StepInfo(step.ended, tasks, slurm_env.of_step(cluster, step) if step.attached else {})
    if worst := step.result:
        info.exit_code, info.error_message = worst.exit_code, worst.message
    return info


def sole_lease(job: Job) -> Lease | None:
    own = [lease for lease in islice(job.leases.values(), 2) if not lease.task.spec.type.per_node]
    sole = own[0] if len(job.leases) == len(own) == 1 else None
    return sole if sole and len(sole.numbers) == 1 and job.allocations and _accepts_steps(sole) else None


def find(cluster: Cluster, job_id: int, step_id: str) -> Step:
    if job := cluster.jobs.get(job_id):
        for lease in job.leases.values():
            if step_id in lease.steps:
                return lease.steps[step_id]
    raise NotFound(f"Job {job_id} has no step {step_id}. Its task may have ended.")


def _accepts_steps(lease: Lease) -> bool:
    return lease.sent and not lease.last_report and not lease.disposition_of(lease.numbers[0])


def _check_size(program: Program) -> None:
    if len(msgspec.json.encode(program)) > MAX_PROGRAM_BYTES:
        raise InvalidRequest(f"A step's arguments and variables can take at most {MAX_PROGRAM_BYTES // 2**20} MiB.")


def _usable_cores(parent: Lease, request: NewStep) -> Counter[str]:
    only, excluded = ([name.lower() for name in names] for names in (request.only_nodes, request.excluded_nodes))
    if foreign := [name for name in only if name not in parent.slots]:
        own = fold(parent.slots)[:200]
        raise InvalidRequest(f"{foreign[0]} is not a node of job {parent.job_id}, which has {own}.")
    return Counter({name: width(parent.slots[name]) for name in only or parent.slots if name not in excluded})


def _layouts(job: Job, request: NewStep, available: int) -> list[Layout]:
    """In order of preference. Unless it names a count of nodes, a step spreads as widely as the job does."""
    tasks = request.tasks or (request.nodes or available or 1) * (request.tasks_per_node or 1)
    if tasks > MAX_STEP_TASKS:
        raise InvalidRequest(f"A step can have at most {MAX_STEP_TASKS:,} tasks.")
    cores = request.cores_per_task or (job.spec.layout or Layout()).cores_per_task
    layout = Layout(tasks, cores, request.nodes, request.tasks_per_node)
    check_layout(layout)
    return [layout] if request.nodes else [layout.on(min(tasks, available) or 1), layout]


def _place(layouts: list[Layout], cores: Counter[str]) -> list[str]:
    for layout in layouts:
        roomiest = {name for name, _ in cores.most_common(layout.nodes)}
        names = [name for name in cores if name in roomiest]
        if counts := layout.spread([cores[name] for name in names]):
            return [name for name, count in zip(names, counts, strict=True) for _ in range(count)]
    return []


def _place_with_gpus(
    layouts: list[Layout], cores: Counter[str], gpus: dict[str, list[int]], request: NewStep
) -> tuple[list[str], dict[str, list[int]]] | None:
    """The node of each rank, and the GPUs, dealt to those nodes in turn."""
    least = request.gpus_per_node or min(request.gpus, 1)
    places = _place(layouts, Counter({name: count for name, count in cores.items() if len(gpus[name]) >= least}))
    dealt: dict[str, list[int]] = {name: [] for name in places if least}
    wanted = max(request.gpus, request.gpus_per_node * len(dealt))
    rounds = zip_longest(*([(name, gpu) for gpu in gpus[name]] for name in dealt))
    taken = list(islice((each for one_round in rounds for each in one_round if each), wanted))
    for name, gpu in taken:
        dealt[name].append(gpu)
    return (places, dealt) if places and len(taken) == wanted else None

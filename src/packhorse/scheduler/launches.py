"""A launch is what one `srun` runs: a step for each rank, on cores of a job's running task.

It is created first and started later, because SrunProlog runs in between and must know its number.
"""

from collections import Counter
from itertools import islice, zip_longest

import msgspec

from packhorse.model.api import LaunchedTask, LaunchInfo, NewLaunch, Receipt
from packhorse.model.checks import check_layout, check_variables
from packhorse.model.desktops import CREATE_CONSOLE, wishes
from packhorse.model.errors import InvalidRequest, NotFound, WrongState
from packhorse.model.hostlists import fold
from packhorse.model.messages import StepCommand
from packhorse.model.records import Halt
from packhorse.model.slots import gpus_in, width
from packhorse.model.values import MAX_LAUNCH_TASKS, Layout
from packhorse.scheduler import desktops, events, placement, steps, variables
from packhorse.scheduler.state import Cluster, Job, Launch, Lease

MAX_PROGRAM_BYTES = 2 * 2**20
MAX_OVERLAPPING = 256
KEPT = 1024
"""How many launches that have ended a task keeps, for clients that have yet to ask how."""


def create(cluster: Cluster, event: events.CreateLaunch) -> Receipt:
    job, request = cluster.job(event.job_id), event.launch
    check_variables(request.program.env)
    if len(msgspec.json.encode(request.program)) > MAX_PROGRAM_BYTES:
        raise InvalidRequest(f"A step's arguments and variables can take at most {MAX_PROGRAM_BYTES // 2**20} MiB.")
    parent = sole_lease(job)
    if parent is None:
        raise WrongState(f"Job {job.id} is {job.state}, and a launch needs it to be running exactly one task.")
    if any(wish.creates for wish in wishes(request.program.env)) and not desktops.creates_console(
        cluster, job, parent.task
    ):
        raise InvalidRequest(f"{CREATE_CONSOLE} must be set for the whole job, and not for one step.")
    cores = _usable_cores(parent, request)
    layouts = _layouts(job, request, len(cores))
    if not _place(layouts, cores):
        raise InvalidRequest(f"Job {job.id} holds too few cores or nodes for {placement.describe(layouts[-1])}.")
    gpus = {name: gpus_in(parent.cores[name]) for name in cores}
    if not _place_with_gpus(layouts, cores, gpus, request):
        raise InvalidRequest(f"Job {job.id} holds too few GPUs on the nodes that this step could use.")
    live = [launch for launch in parent.launches.values() if not launch.ended]
    for launch in () if request.overlap else live:
        cores.subtract({name: count * launch.cores_per_task for name, count in Counter(launch.places).items()})
        for name in launch.gpus.keys() & gpus.keys() if launch.cores_per_task else ():
            gpus[name] = [gpu for gpu in gpus[name] if gpu not in launch.gpus[name]]
    placed = _place_with_gpus(layouts, +cores, gpus, request)
    if not placed or (request.overlap and sum(not launch.cores_per_task for launch in live) >= MAX_OVERLAPPING):
        return Receipt(notes=[f"Other steps of job {job.id} are using its cores or GPUs."])
    places, dealt = placed

    if len(parent.launches) - len(live) >= KEPT:
        _forget(cluster, next(launch for launch in parent.launches.values() if launch.ended))
    launch = Launch(
        job_id=job.id,
        number=job.launch_count,
        lease=parent.id,
        program=request.program,
        places=places,
        cores_per_task=0 if request.overlap else layouts[0].cores_per_task,
        gpus=dealt,
        parent=parent,
    )
    job.launch_count += 1
    cluster.save_job(job)
    attach(cluster, launch)
    cluster.changes.launches[job.id, launch.number] = launch
    return Receipt(job.id, step_id=str(launch.number))


def start(cluster: Cluster, event: events.StartLaunch) -> Receipt:
    launch = find(cluster, event.job_id, event.number)
    if launch.halt or not steps.accepts_steps(launch.parent):
        raise WrongState(f"Step {launch.job_id}.{launch.number} or its job has been stopped.")
    for rank, node in enumerate(() if launch.steps else launch.places):
        command = StepCommand("", launch.program.limits, launch.program.terminal and not rank, launch.number, rank)
        steps.begin(cluster, launch.parent, node, command, launch.number, rank)
    return Receipt(launch.job_id)


def cancel(cluster: Cluster, event: events.CancelLaunch) -> Receipt:
    stop(cluster, find(cluster, event.job_id, event.number), force=event.force)
    return Receipt(event.job_id)


def stop(cluster: Cluster, launch: Launch, *, force: bool) -> None:
    if not launch.ended and (launch.halt is None or force):
        launch.halt = Halt(force=force)
        cluster.changes.launches[launch.job_id, launch.number] = launch
        for step in launch.steps.values():
            if step.result is None:
                steps.send(cluster, step)
        steps.slim_if_ended(cluster, launch)


def describe(cluster: Cluster, event: events.DescribeLaunch) -> LaunchInfo:
    launch = find(cluster, event.job_id, event.number)
    tasks = [LaunchedTask(node) for node in launch.places]
    for rank, step in launch.steps.items():
        tasks[rank].step_id = step.id
        if result := step.result:
            tasks[rank] = LaunchedTask(step.node, step.id, True, result.exit_code, result.signal, result.message)
    return LaunchInfo(launch.ended, tasks, variables.of_launch(cluster, launch))


def attach(cluster: Cluster, launch: Launch) -> None:
    launch.parent.launches[launch.number] = launch
    cluster.attended[launch.job_id] = None


def sole_lease(job: Job) -> Lease | None:
    own = [lease for lease in islice(job.leases.values(), 2) if not lease.task.spec.type.per_node]
    sole = own[0] if len(job.leases) == len(own) == 1 else None
    return sole if sole and len(sole.numbers) == 1 and job.holdings and steps.accepts_steps(sole) else None


def find(cluster: Cluster, job_id: int, number: int) -> Launch:
    for lease in cluster.jobs[job_id].leases.values() if job_id in cluster.jobs else ():
        if number in lease.launches:
            return lease.launches[number]
    raise NotFound(f"Job {job_id} has no step {number}. The job may have ended.")


def _usable_cores(parent: Lease, request: NewLaunch) -> Counter[str]:
    only, excluded = ([name.lower() for name in names] for names in (request.only_nodes, request.excluded_nodes))
    if foreign := [name for name in only if name not in parent.cores]:
        raise InvalidRequest(
            f"{foreign[0]} is not a node of job {parent.job_id}, which has {fold(parent.cores)[:200]}."
        )
    return Counter({name: width(parent.cores[name]) for name in only or parent.cores if name not in excluded})


def _layouts(job: Job, request: NewLaunch, available: int) -> list[Layout]:
    """In order of preference. Unless it names a count of nodes, a launch spreads as widely as the job does."""
    tasks = request.tasks or (request.nodes or available or 1) * (request.tasks_per_node or 1)
    if tasks > MAX_LAUNCH_TASKS:
        raise InvalidRequest(f"A step can have at most {MAX_LAUNCH_TASKS:,} tasks.")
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
    layouts: list[Layout], cores: Counter[str], gpus: dict[str, list[int]], request: NewLaunch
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


def _forget(cluster: Cluster, launch: Launch) -> None:
    for step in launch.steps.values():
        steps.forget(cluster, step)
    del launch.parent.launches[launch.number]
    cluster.changes.launches[launch.job_id, launch.number] = None

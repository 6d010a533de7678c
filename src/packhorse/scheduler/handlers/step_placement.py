"""Where a new step's ranks go, among the cores and GPUs that its job holds and its other steps leave."""

from collections import Counter
from itertools import islice, zip_longest
from typing import NamedTuple

from msgspec.structs import replace

from packhorse.model.api import NewStep
from packhorse.model.errors import InvalidRequest
from packhorse.model.hostlists import fold
from packhorse.model.slots import cores_in, gpus_in, width
from packhorse.model.spec import layouts
from packhorse.model.spec.checks import check_layout
from packhorse.model.spec.values import MAX_STEP_TASKS, Layout
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.resources import feasibility
from packhorse.scheduler.state import Lease, Step


class Placement(NamedTuple):
    places: list[str]
    cores_per_task: int
    cores: dict[str, list[int]]
    gpus: dict[str, list[int]]


class _Stock(NamedTuple):
    """What a step could have of one node."""

    width: int
    sockets: dict[int, int]
    """By core, leaving out those that other steps are bound to."""
    gpus: list[int]


def place(cluster: Cluster, parent: Lease, request: NewStep, others: list[Step]) -> Placement | None:
    """None if it must wait for the `others`. Raises InvalidRequest if that would not help."""
    stocks = _stocks(cluster, parent, request)
    choices, job = _layouts(parent, request, len(stocks)), f"Job {parent.job_id}"
    if not any(_places(replace(each, gpus_per_task=0), stocks, request) for each in choices):
        raise InvalidRequest(f"{job} holds too few cores or nodes for {feasibility.describe(choices[-1])}.")
    # A job that holds more cores on a node than its tasks name, as for its GPUs, has asked for them for those tasks.
    shares_out = bool((parent.job.spec.layout or Layout()).cores_per_node and not request.cores_per_task)
    if not (placement := _place(choices, stocks, request, shares_out)):
        kind = f"{request.gpu_type} GPUs" if request.gpu_type else "GPUs"
        raise InvalidRequest(f"{job} holds too few {kind} on the nodes that this step could use.")
    _check_program(parent, request, placement)
    for step in others:
        for name, count in Counter(step.places).items():
            if stock := stocks.get(name):
                bound, taken = set(step.cores.get(name, ())), step.gpus.get(name, ())
                stocks[name] = _Stock(
                    max(0, stock.width - count * step.cores_per_task),
                    {core: socket for core, socket in stock.sockets.items() if core not in bound},
                    [gpu for gpu in stock.gpus if gpu not in taken],
                )
    return _place(choices, stocks, request, shares_out) if others else placement


def _stocks(cluster: Cluster, parent: Lease, request: NewStep) -> dict[str, _Stock]:
    only = [name.lower() for name in request.places or request.only_nodes]
    if foreign := [name for name in only if name not in parent.slots]:
        own = fold(parent.slots)[:200]
        raise InvalidRequest(f"{foreign[0]} is not a node of job {parent.job_id}, which has {own}.")
    stocks, excluded = {}, {name.lower() for name in request.excluded_nodes}
    needs_sockets = request.tasks_per_socket or request.program.binding.level
    wanted = set(only or parent.slots) - excluded
    for name in parent.slots:  # Ranks follow the job's order of nodes, however the step lists them.
        if name in wanted:
            node, slots = cluster.nodes[name], parent.slots[name]
            sockets = {core: node.hardware.cores[core].socket for core in cores_in(slots)} if needs_sockets else {}
            stocks[name] = _Stock(width(slots), sockets, gpus_in(node.of_gpu_type(request.gpu_type, slots)))
    return stocks


def _layouts(parent: Lease, request: NewStep, available: int) -> list[Layout]:
    """In order of preference. Unless it is packed or names a count of nodes, a step spreads as widely as the job."""
    tasks = len(request.places) or request.tasks or (request.nodes or available or 1) * (request.tasks_per_node or 1)
    if tasks > MAX_STEP_TASKS:
        raise InvalidRequest(f"A step can have at most {MAX_STEP_TASKS:,} tasks.")
    layout = Layout(
        tasks,
        request.cores_per_task or (parent.job.spec.layout or Layout()).cores_per_task,
        request.nodes,
        request.tasks_per_node,
        tasks_per_socket=request.tasks_per_socket,
        gpus_per_task=request.gpus_per_task,
        tasks_per_gpu=request.tasks_per_gpu,
        plane=request.plane,
        packed=request.packed,
        fills_sockets=request.fills_sockets,
    )
    check_layout(layout)
    return [layout] if request.nodes or request.packed else [layout.on(min(tasks, available) or 1), layout]


def _place(choices: list[Layout], stocks: dict[str, _Stock], request: NewStep, shares_out: bool) -> Placement | None:
    least = request.gpus_per_node or min(request.gpus, 1)
    stocks = {name: stock for name, stock in stocks.items() if len(stock.gpus) >= least}
    layout, places = choices[0], next(filter(None, (_places(each, stocks, request) for each in choices)), [])
    counts, cores = Counter(places), {}
    gpus = {name: stocks[name].gpus[: max(least, layout.gpus_for(count))] for name, count in counts.items()}
    # What is still lacking of a total is dealt to the nodes in turn.
    rounds = zip_longest(*([(name, gpu) for gpu in stocks[name].gpus[len(own) :]] for name, own in gpus.items()))
    lacking = max(0, request.gpus - sum(map(len, gpus.values())))
    for name, gpu in islice((each for one_round in rounds for each in one_round if each), lacking):
        gpus[name].append(gpu)
    if not places or sum(map(len, gpus.values())) < request.gpus:
        return None
    if request.program.binding.level:
        for name, count in counts.items():
            order = layouts.core_order(layout, sockets := stocks[name].sockets)
            cores[name] = sorted(sockets) if shares_out else order[: count * layout.cores_per_task]
    return Placement(places, layout.cores_per_task, cores, {name: own for name, own in gpus.items() if own})


def _places(layout: Layout, stocks: dict[str, _Stock], request: NewStep) -> list[str]:
    """The node of each rank. Empty if they do not fit."""
    cores = +Counter({name: _usable_cores(layout, stock, request) for name, stock in stocks.items()})
    if places := [name.lower() for name in request.places]:
        fits = all(count <= layouts.room(layout, cores[name]) for name, count in Counter(places).items())
        return places if fits else []
    roomiest = {name for name, _ in cores.most_common(layout.nodes)}
    names = [name for name in cores if name in roomiest]
    counts = layouts.spread(layout, [cores[name] for name in names]) or []
    return layouts.places(layout, dict(zip(names, counts, strict=False)))


def _usable_cores(layout: Layout, stock: _Stock, request: NewStep) -> int:
    cores = layout.task_cores if request.overcommit else stock.width
    if not layout.narrows:
        return cores
    sockets = list(stock.sockets.values()) if layout.tasks_per_socket else [0] * cores
    return min(cores, layouts.usable_cores(layout, sockets, len(stock.gpus)))


def _check_program(parent: Lease, request: NewStep, placement: Placement) -> None:
    program = request.program
    for rank in range(len(placement.places) if program.commands else 0):
        if layouts.command_of_rank(program.commands, rank) is None:
            raise InvalidRequest(f"No program is given for task {rank}.")
    if (last := max((position for each in program.binding.gpu_lists for position in each), default=None)) is not None:
        for name in set(placement.places):
            if last >= (count := len(placement.gpus.get(name) or gpus_in(parent.slots[name]))):
                raise InvalidRequest(f"A task is bound to GPU {last}, and on {name} the step has {count}.")

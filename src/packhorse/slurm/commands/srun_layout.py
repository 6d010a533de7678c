"""The step that srun's options ask for: its size, what its ranks run and what they are bound to."""

import os
import sys

from msgspec.structs import replace

from packhorse.client.calls import Client
from packhorse.model import api
from packhorse.model.protocol import pmi
from packhorse.model.spec import layouts
from packhorse.model.spec.values import Binding, RankCommand
from packhorse.slurm import files, units
from packhorse.slurm.layout import placing
from packhorse.slurm.layout.shapes import Shape
from packhorse.slurm.layout.sizes import Request, node_names
from packhorse.slurm.nodes import expand
from packhorse.slurm.options import Arguments, Failure, value_of
from packhorse.slurm.tables.layout import GPU_VARIABLES, TASK_VARIABLES
from packhorse.slurm.tables.srun import COMMAND

MPI_KINDS = ("none", "pmi2", "pmix", *(f"pmix_v{version}" for version in range(2, 7)))


def of_ranks(arguments: Arguments) -> api.Program:
    """The part of the program that is settled here. It notes what has no effect, so it comes before that is shown."""
    if os.environ.get("SLURM_HOSTFILE") and not arguments.last_of("distribution", "nodelist", "nodefile"):
        arguments.set("distribution", "arbitrary")
    binding = _cpu_binding(arguments)
    if "gpu-bind" in arguments.values and value_of(arguments, "gpu-bind", placing.parse_gpu_binding) is None:
        arguments.ignored.append(f"--gpu-bind={arguments.values.pop('gpu-bind')}")
    return api.Program(
        arguments=arguments.operands,
        env=_binding_variables(arguments.values.get("cpu-bind", ""), binding),
        commands=_commands(arguments.operands) if "multi-prog" in arguments.values else [],
        binding=binding,
        mpi=_mpi_offer(arguments.values.get("mpi")),
    )


def in_own_job(arguments: Arguments, program: api.Program) -> api.NewStep:
    """It has all of the job, so its GPUs only matter where they limit the tasks on a node."""
    request = Request(arguments)
    layout = request.of_step().layout
    shape = Shape(replace(layout, nodes=None) if layout.most_nodes else layout, 0, 0)
    return replace(_step(arguments, request, shape, program), cores_per_task=None)


def within_job(client: Client, arguments: Arguments, job_id: int, program: api.Program) -> api.NewStep:
    if (first := value_of(arguments, "relative", units.parse_seconds)) is not None:
        if not (rest := list(client.job(job_id).allocation)[first:]):
            raise Failure(f"Unable to create step for job {job_id}: it has no node number {first}.")
        tasks = value_of(arguments, "ntasks", units.parse_count)
        arguments.set("nodelist", ",".join(rest[: _node_count(arguments) or None][:tasks]))
    if os.environ.get("SLURM_JOB_ID", str(job_id)) == str(job_id):
        arguments = _inherited(client, arguments, job_id)
    request, excluded = Request(arguments), node_names(arguments, "exclude")
    request.warn(COMMAND.name)
    shape = request.of_step()
    if shape.layout.most_nodes:
        held = (cores for name, cores in client.job(job_id).allocation.items() if name not in excluded)
        shape = shape._replace(layout=layouts.widest(shape.layout, held))
    program = replace(program, env=program.env | request.variables())
    step = _step(arguments, request, shape, program)
    if request.declines_gpus:
        step = replace(step, program=replace(step.program, binding=replace(step.program.binding, no_gpus=True)))
    overlap = bool(arguments.last_of("overlap", "external-launcher"))
    return replace(step, only_nodes=request.nodes, excluded_nodes=excluded, overlap=overlap)


def filled(client: Client, arguments: Arguments, job_id: int, step: api.NewStep) -> api.NewStep:
    """With -c and no count of tasks, a step on all of its job's nodes has as many tasks as their cores hold."""
    width = value_of(arguments, "cpus-per-task", units.parse_count)
    if not width or step.tasks or step.tasks_per_node or step.tasks_per_socket or step.gpus_per_task:
        return step
    held = client.job(job_id).allocation
    used = held.keys() & set(step.only_nodes or held).difference(step.excluded_nodes)
    if min(len(used), step.nodes or len(used)) < len(held):
        return step
    return replace(step, tasks=max(step.nodes or len(held), sum(cores // width for cores in held.values())))


def _step(arguments: Arguments, request: Request, shape: Shape, program: api.Program) -> api.NewStep:
    layout, sizes = shape.layout, request.sizes
    implied = Binding(gpus_per_task=layout.gpus_per_task, tasks_per_gpu=layout.tasks_per_gpu)
    gpus = value_of(arguments, "gpu-bind", placing.parse_gpu_binding) or implied
    binding = replace(gpus, level=program.binding.level, cpu_lists=program.binding.cpu_lists)
    names_cores = sizes.cores_per_task or (sizes.cores_per_gpu and layout.gpus_per_task)
    return api.NewStep(
        program=replace(program, binding=replace(binding, verbose=program.binding.verbose)),
        tasks=None if layout.tasks_implied else layout.tasks,
        cores_per_task=layout.cores_per_task if names_cores else None,
        nodes=layout.nodes,
        tasks_per_node=layout.tasks_per_node,
        tasks_per_socket=layout.tasks_per_socket,
        gpus=shape.gpus,
        gpus_per_node=shape.gpus_per_node,
        gpus_per_task=layout.gpus_per_task,
        tasks_per_gpu=layout.tasks_per_gpu,
        gpu_type=request.gpu_type,
        plane=layout.plane,
        packed=layout.packed,
        fills_sockets=layout.fills_sockets,
        places=tuple(request.places),
        overcommit=request.overcommit,
    )


def _inherited(client: Client, arguments: Arguments, job_id: int) -> Arguments:
    """`arguments`, with what the variables of the job that srun is part of add to the step's size."""
    if "ntasks" not in arguments.values:
        arguments = arguments.over(COMMAND.from_variables(TASK_VARIABLES))
    if (gpus := COMMAND.from_variables(GPU_VARIABLES)).values:
        # A step sees all of the job's GPUs anyway, so only a number that the script has changed asks for something.
        given = client.job(job_id).spec.env
        if any(os.environ.get(name) != given.get(name) for name in GPU_VARIABLES):
            arguments = arguments.over(gpus)
    tasks, nodes = value_of(arguments, "ntasks", units.parse_count), _node_count(arguments)
    lowered = value_of(COMMAND.from_variables(["SLURM_JOB_NUM_NODES"]), "nodes", units.parse_count)
    if lowered and lowered < nodes and not arguments.last_of("nodes", "nodelist", "nodefile"):
        arguments.set("nodes", str(min(lowered, tasks or lowered)))
    drop_low_tasks_per_node(arguments)
    return arguments


def drop_low_tasks_per_node(arguments: Arguments) -> None:
    tasks, per_node = (value_of(arguments, name, units.parse_count) for name in ("ntasks", "ntasks-per-node"))
    if tasks and per_node and 0 < (nodes := _node_count(arguments)) * per_node < tasks:
        cause = f"which doesn't match the requested tasks {tasks} with the number of requested nodes {nodes}"
        warning = f"can't honor --ntasks-per-node set to {per_node} {cause}. Ignoring --ntasks-per-node."
        print(f"srun: Warning: {warning}", file=sys.stderr)
        del arguments.values["ntasks-per-node"]


def _node_count(arguments: Arguments) -> int:
    """The most nodes that a step could use, or 0 if that is not known."""
    if "nodes" in arguments.values:
        return value_of(arguments, "nodes", lambda text: units.parse_count(text.rpartition("-")[2])) or 0
    names = node_names(arguments, "nodelist") or expand(os.environ.get("SLURM_JOB_NODELIST", ""))
    return len(set(names).difference(node_names(arguments, "exclude")))


def _cpu_binding(arguments: Arguments) -> Binding:
    """A hint counts unless --cpu-bind says more than how much to print."""
    binding = value_of(arguments, "cpu-bind", placing.parse_cpu_binding) or Binding()
    if set(arguments.values.get("cpu-bind", "").lower().split(",")) <= {"", "verbose", "v", "quiet", "q"}:
        return replace(binding, level=value_of(arguments, "hint", placing.parse_hint))
    return binding


def _binding_variables(text: str, binding: Binding) -> dict[str, str | None]:
    kind = ",".join(word for word in text.split(",") if word.lower() not in ("verbose", "v", "quiet", "q"))
    if not (kind := kind or (binding.level.value if binding.level else "")):
        return {}
    mode, (name, colon, items) = "verbose" if binding.verbose else "quiet", kind.partition(":")
    values = {"": f"{mode},{kind}", "_VERBOSE": mode, "_TYPE": name + colon, "_LIST": items}
    return {f"SLURM_CPU_BIND{suffix}": value for suffix, value in values.items()}


def _commands(operands: list[str]) -> list[RankCommand]:
    try:
        return placing.parse_commands(files.read(operands[0]), operands[1:])
    except OSError as error:
        raise Failure(f"Unable to open configuration file {operands[0]}: {error.strerror}") from None
    except ValueError as error:
        raise Failure(f"Invalid configuration file {operands[0]}: {error}") from None


def _mpi_offer(kind: str | None) -> pmi.Offer | None:
    if kind is not None and kind not in MPI_KINDS:
        raise Failure(f"Invalid MPI type '{kind}', --mpi=list for acceptable types")
    secret = os.urandom(16).hex()
    if kind is None:
        return pmi.Offer(secret, automatic=True)
    return None if kind == "none" else pmi.Offer(secret, pmi=kind == "pmi2", pmix=kind != "pmi2")

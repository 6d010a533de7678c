"""The job that the options of sbatch, srun or salloc ask for."""

import os
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from packhorse.client import caller
from packhorse.client.calls import Client
from packhorse.model import api, hostlists
from packhorse.model.errors import InvalidRequest, NotAllowed, NotFound
from packhorse.model.spec import grammar
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.model.spec.states import Forwarding, GroupOperator, Syntax
from packhorse.model.spec.values import BUILT_IN_GROUPS, Layout, Resources
from packhorse.model.templates.template import DEFAULT as DEFAULT_TEMPLATE
from packhorse.slurm import dependencies, extras, files, forwarding, ids, inheritance, timing, units
from packhorse.slurm.options import Arguments, Command, Failure, unsupported
from packhorse.system import plugins

Value = TypeVar("Value")

_ENCLOSING_JOB = re.compile(
    r"SLURM_(JOB|STEP|ARRAY_|SUBMIT_|SRUN_COMM_|LAUNCH_NODE_|PTY_|MEM_PER_|CPU_BIND|NTASKS|CPUS_).*|SLURMD_NODENAME|"
    r"SLURM_(NODELIST|NNODES|NPROCS|TASKS_PER_NODE|PROCID|LOCALID|NODEID|GTIDS|TASK_PID|RESTART_COUNT|SCRIPT_CONTEXT)|"
    r"SLURM_GPUS(_PER_NODE)?"
)


def job_spec(
    command: Command, arguments: Arguments, client: Client, default_name: str, default_x11: Forwarding = Forwarding.ALL
) -> JobSpec:
    """The job that these options ask for. Its variables follow `--export`, if the command has that."""
    values = arguments.values
    options = plugin_options(command, arguments, client)
    name, shape = values.get("job-name") or default_name, layout(command, arguments)
    if arguments.last_of("gpus", "gpus-per-node", "gres") == "gpus" and gpus_per_node(arguments, 1):
        # A total can be divided only among a known number of nodes.
        shape = shape.on(shape.nodes or -(-shape.tasks // (shape.tasks_per_node or shape.tasks)))
    partitions = grammar.NAMES.parse(values.get("partition", ""))
    memory = arguments.last_of("mem", "mem-per-cpu")
    megabytes = value_of(arguments, memory, units.parse_megabytes) or 0
    variables = inheritance.environment(arguments)
    variables = {key: value for key, value in variables.items() if not _ENCLOSING_JOB.fullmatch(key)}
    variables |= submitter_variables()
    variables |= _requested_variables(arguments, shape)
    if megabytes:
        variables["SLURM_MEM_PER_NODE" if memory == "mem" else "SLURM_MEM_PER_CPU"] = str(megabytes)
    x11 = forwarding.choice(arguments, default_x11)
    spec = JobSpec(
        name=name,
        template=values.get("qos") or DEFAULT_TEMPLATE,
        project=values.get("account", ""),
        comment=values.get("comment", ""),
        custom_properties={name: values[name] for name in extras.LABELS if values.get(name)},
        priority=value_of(arguments, "priority", extras.parse_priority) or JobSpec().priority,
        layout=shape,
        runtime=value_of(arguments, "time", units.parse_limit),
        min_runtime=value_of(arguments, "time-min", units.parse_limit),
        deadline=value_of(arguments, "deadline", units.parse_moment),
        warning_signal=value_of(arguments, "signal", partial(timing.parse_warning, command.name)),
        exclusive="exclusive" in values,
        node_groups=partitions,
        node_group_op=GroupOperator.UNIFORM if len(partitions) > 1 else GroupOperator.INTERSECT,
        constraint=value_of(arguments, "constraint", grammar.CONSTRAINT.parse) or "",
        reservation=values.get("reservation", ""),
        requested_nodes=node_names(arguments, "nodelist"),
        excluded_nodes=node_names(arguments, "exclude"),
        **dependencies.resolve(client, values.get("dependency", "")),
        hold_until=value_of(arguments, "begin", units.parse_start),
        env={**forwarding.UNSET} if x11 else {},
        node_memory=megabytes if memory == "mem" else 0,
        process_memory=megabytes if memory == "mem-per-cpu" else 0,
        plugin_options=dict(options),
        x11=x11,
        licenses=value_of(arguments, "licenses", extras.parse_licenses) or (),
        email_address=values.get("mail-user", ""),
        **value_of(arguments, "mail-type", extras.parse_mail_types) or {},
    )
    if spec.deadline and spec.hold_until and spec.hold_until > spec.deadline:
        raise Failure("Incompatible begin and deadline time specification")
    spec = replace(spec, **value_of(arguments, "nice", timing.parse_nice) or {})
    return inheritance.inherited(arguments, spec, variables)


def check_licenses(client: Client, job: JobSpec) -> None:
    """Refuse a licence that nothing would count, as Slurm does, since the job would run whether or not one is free."""
    if not job.licenses:
        return
    from packhorse.client import templates

    parameters = client.parameters()
    listed = {item.partition(":")[0] for item in grammar.NAMES.parse(parameters["Licenses"].lower())}
    unknown = sorted(grammar.license_counts(job.licenses).keys() - listed)
    if unknown and not (
        parameters["ActivationFilterProgram"] or templates.rules_of(client, job.template).activation_filters
    ):
        raise Failure(f"Invalid license specification: the parameter Licenses does not list {unknown[0]}")


def try_out(name: str, client: Client, request: api.NewJob) -> int:
    """What `--test-only` does."""
    try:
        trial = client.try_job(request)
    except (InvalidRequest, NotAllowed, NotFound) as error:
        raise Failure(f"allocation failure: {error}", bare=True) from None
    spec, start = request.spec, trial.start
    print(
        f"{name}: Job {trial.job_id} to start at {units.show_moment(start and start.time)} using "
        f"{(spec.layout or Layout()).cores} processors on nodes {hostlists.fold(start.nodes) if start else '(null)'} "
        f"in partition {','.join(spec.node_groups) or BUILT_IN_GROUPS[0]}",
        file=sys.stderr,
    )
    return 0


def stated(arguments: Arguments) -> tuple[str, ...]:
    """`--time=0` leaves the run time at its default, which a template's must not replace. So may --priority."""
    fields = {"time": "runtime", "priority": "priority"}
    return tuple(field for option, field in fields.items() if option in arguments.values)


def run_as(arguments: Arguments) -> str:
    return ids.user_name(arguments.values.get("uid", ""))


def task_spec(arguments: Arguments, job: JobSpec, words: list[str], **fields: Any) -> TaskSpec:
    """The one task of a job from `job_spec`, which holds all of its cores. `fields` are more of TaskSpec's."""
    shape = job.layout or Layout()
    return TaskSpec(
        words,
        syntax=Syntax.SLURM,
        resources=Resources(shape.cores, shape.most_cores),
        gpus=gpus_per_node(arguments, shape.nodes or 1),
        workdir=workdir(arguments),
        **fields,
    )


def gpus_per_node(arguments: Arguments, nodes: int) -> int:
    option = arguments.last_of("gpus", "gpus-per-node", "gres")
    count = value_of(arguments, option, extras.parse_gres if option == "gres" else extras.parse_gpus) or 0
    if option == "gpus" and count % nodes:
        raise unsupported(f"Sharing --gpus={count} unevenly among {nodes} nodes", "Use --gpus-per-node.")
    return count // nodes if option == "gpus" else count


def layout(command: Command, arguments: Arguments) -> Layout:
    tasks, per_task, per_node = (
        value_of(arguments, name, units.parse_count) for name in ("ntasks", "cpus-per-task", "ntasks-per-node")
    )
    listed = len(node_names(arguments, "nodelist"))
    nodes, most = value_of(arguments, "nodes", _parse_node_range) or (listed, listed)
    if listed and nodes > listed:
        raise unsupported("Asking for more --nodes than --nodelist names")
    if listed:  # The job must have every node that is listed, as far as --nodes allows.
        nodes = most = min(most, listed)
    if tasks and nodes > tasks:
        warning = f"can't run {tasks} processes on {nodes} nodes, setting nnodes to {tasks}"
        print(f"{command.name}: Warning: {warning}", file=sys.stderr)
        nodes = tasks
    if tasks and per_node and nodes:
        nodes = min(most, max(nodes, -(-tasks // per_node)))
    most = min(most, tasks or most)
    return Layout(
        tasks or (nodes or 1) * (per_node or 1),
        per_task or 1,
        nodes or None,
        per_node,
        most_nodes=most if most > nodes else None,
        tasks_implied=not tasks,
    )


def plugin_options(command: Command, arguments: Arguments, client: Client) -> dict[str, str]:
    """The options that are not Slurm's, once it is known that each is a plugin's."""
    if not arguments.foreign:
        return {}
    from importlib.metadata import entry_points

    # Where no plugin is installed, a slip of the finger need not reach the head, or start one.
    names = client.parameters().get("TaskPlugin", "") if entry_points(group=plugins.GROUP) else ""
    known = plugins.options(grammar.NAMES.parse(names))
    for name, value in arguments.foreign.items():
        if name not in known:
            raise command.misuse(f"unrecognized option '--{name}{value and '='}{value}'")
    return arguments.foreign


def value_of(arguments: Arguments, name: str | None, parse: Callable[[str], Value]) -> Value | None:
    """The parsed value of an option, if it was given."""
    if name is None or (text := arguments.values.get(name)) is None:
        return None
    try:
        return parse(text)
    except ValueError as error:
        if parse is units.parse_count:
            raise Failure(f'Invalid numeric value "{text}" for --{name}.') from None
        raise Failure(f"Invalid --{name} specification{f': {error}' if str(error) else ''}", 255) from None


def node_names(arguments: Arguments, name: str) -> tuple[str, ...]:
    if name == "nodelist" and arguments.last_of("nodelist", "nodefile") == "nodefile":
        names = value_of(arguments, "nodefile", lambda path: _expand(os.path.join(os.curdir, path)))
    else:
        names = value_of(arguments, name, _expand)
    return tuple(dict.fromkeys(map(str.lower, names or ())))


def workdir(arguments: Arguments) -> str:
    return caller.absolute(arguments.values.get("chdir", ""))


def submitter_variables() -> dict[str, str]:
    return {"SLURM_SUBMIT_DIR": caller.current_folder(), "SLURM_SUBMIT_HOST": os.uname().nodename}


def _expand(text: str) -> list[str]:
    if "/" not in text:
        return hostlists.expand(text)
    try:  # As in Slurm, a slash makes it a file's name.
        return hostlists.expand(re.sub("#.*", "", files.read(text)))
    except OSError as error:
        raise ValueError(f"the file cannot be read: {error.strerror}") from None


def _parse_node_range(text: str) -> tuple[int, int]:
    least, dash, most = text.partition("-")
    ends = units.parse_count(least), units.parse_count(most if dash else least)
    if ends[0] > ends[1]:
        raise ValueError("the minimum is above the maximum")
    return ends


def _requested_variables(arguments: Arguments, shape: Layout) -> dict[str, str]:
    """The variables that Slurm sets only if their option was given."""
    variables: dict[str, int] = {}
    if "ntasks" in arguments.values:  # With --ntasks-per-node alone, the head counts them once it knows the nodes.
        variables |= {"SLURM_NTASKS": shape.tasks, "SLURM_NPROCS": shape.tasks}
    if shape.tasks_per_node:
        variables["SLURM_NTASKS_PER_NODE"] = shape.tasks_per_node
    if "cpus-per-task" in arguments.values:
        variables["SLURM_CPUS_PER_TASK"] = shape.cores_per_task
    named = {"SLURM_GPUS": "gpus", "SLURM_GPUS_PER_NODE": "gpus-per-node"}
    given = {name: arguments.values[option] for name, option in named.items() if option in arguments.values}
    return given | {name: str(value) for name, value in variables.items()}

"""`srun`: runs tasks on the cores of a job, or of an allocation of its own, with their streams attached."""

import os
import sys
import time
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from packhorse.client.calls import Client
from packhorse.model import api
from packhorse.model.errors import InvalidRequest, NotAllowed, NotFound, PackhorseError, WrongState
from packhorse.model.protocol import pmi, streams, x11
from packhorse.model.protocol.hooks import USER_EPILOG, USER_PROLOG
from packhorse.model.spec.states import Forwarding
from packhorse.model.spec.values import Layout
from packhorse.slurm import allocations, forwarding, inheritance, requests, tool, units
from packhorse.slurm.allocations import Invocation, Signals
from packhorse.slurm.commands.srun_console import Choices, Console, window_size
from packhorse.slurm.commands.srun_hooks import Hooks, has_prolog
from packhorse.slurm.commands.srun_step import Follower, exit_code
from packhorse.slurm.nodes import expand
from packhorse.slurm.options import Arguments, Failure, unsupported
from packhorse.slurm.tables.layout import GPU_VARIABLES, TASK_VARIABLES
from packhorse.slurm.tables.srun import COMMAND, step_variables
from packhorse.system import limits
from packhorse.system.limits import allow_more_descriptors

if TYPE_CHECKING:
    from packhorse.client.x11.relay import Relay

_OF_THE_JOB_ALONE = ("constraint", "mem", "mem-per-cpu")
"""Slurm applies these to a step too. Here a step has its job's memory and nodes."""
_MPI_KINDS = ("none", "pmi2", "pmix", *(f"pmix_v{version}" for version in range(2, 7)))


def main(words: list[str]) -> int:
    typed = COMMAND.typed(words)
    job_id = _job_id(typed)
    arguments = COMMAND.checked(typed.over(_from_variables(step_variables() if job_id else None)))
    if arguments.values.get("mpi") == "list":
        print("MPI plugin types are...", *_MPI_KINDS, sep="\n\t")
        return 0
    _check(arguments)
    _fill_closed_streams()
    if job_id:
        arguments.ignored += (f"--{name}" for name in _OF_THE_JOB_ALONE if arguments.values.get(name, "0") != "0")
    tool.show_ignored("srun", arguments)
    inheritance.apply_umask(arguments)
    choices, call = Choices(arguments), Invocation("srun", arguments)
    client = call.client
    if "test-only" in arguments.values:
        spec = requests.job_spec(COMMAND, arguments, client, default_name="srun")
        return requests.try_out("srun", client, allocations.new_job(call, spec, arguments.operands or ["true"]))
    if job_id:
        exported = inheritance.environment(arguments)
        requests.plugin_options(COMMAND, arguments, client)
        program, relay = _forward_step(client, job_id, arguments, _program(arguments, choices, exported, timed=True))
        request = _within_job(client, arguments, job_id, program)
        return exit_code(_run_step(call, job_id, request, choices, Signals(), relay))

    spec = requests.job_spec(COMMAND, arguments, client, default_name=os.path.basename(arguments.operands[0]))
    relay = _relay(client) if spec.x11 else None
    layout, signals = spec.layout or Layout(), Signals()
    request = api.NewStep(
        program=_program(arguments, choices, spec.env, timed=False),
        tasks=None if layout.tasks_implied else layout.tasks,
        nodes=None if layout.most_nodes else layout.nodes,
        tasks_per_node=layout.tasks_per_node,
    )
    # Until a job has been given to its client, a failed Prolog can move it. But in Slurm's order SrunProlog is first.
    early = not has_prolog(call)
    with allocations.allocated(call, spec, arguments.operands, signals, awaits_prologs=early) as allocation:
        try:
            status = _run_step(call, allocation.job_id, request, choices, signals, relay)
        except Failure:
            allocation.wait_status = None if signals.received else 256
            raise
        allocation.wait_status = None if signals.received else status
    return exit_code(status)


def _from_variables(names: Container[str] | None) -> Arguments:
    arguments = COMMAND.from_variables(names)
    if _binds(arguments):  # It changes no result, and a site's profile may ask for it for everyone.
        del arguments.values["cpu-bind"]
        arguments.ignored.append("SLURM_CPU_BIND")
    return arguments


def _binds(arguments: Arguments) -> bool:
    return not set(arguments.values.get("cpu-bind", "none").lower().split(",")) <= {"none", "no", "quiet", "q"}


def _check(arguments: Arguments) -> None:
    values = arguments.values
    if not arguments.operands and "test-only" not in values:
        raise Failure("srun: fatal: No command given to execute.", bare=True)
    if values.get("mpi", "none") not in _MPI_KINDS:
        raise Failure(f"Invalid MPI type '{values['mpi']}', --mpi=list for acceptable types")
    if _binds(arguments):
        raise unsupported(f"--cpu-bind={values['cpu-bind']}")
    if "relative" in values and arguments.last_of("nodelist", "nodefile", "exclude"):
        raise Failure("-r,--relative not allowed with -w,--nodelist or -x,--exclude.")
    requests.value_of(arguments, "wait", units.parse_seconds)
    if not (values.get("kill-on-bad-exit") or "1").isdecimal():
        raise Failure(f'Invalid numeric value "{values["kill-on-bad-exit"]}" for --kill-on-bad-exit.')


def _job_id(arguments: Arguments) -> int | None:
    named = arguments.values.get("jobid") or os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID")
    if named and not (named.isascii() and named.isdigit() and 0 < len(named.lstrip("0")) < 16):
        raise Failure(f'Invalid job id "{named}".')
    return int(named) if named else None


def _inherited(client: Client, arguments: Arguments, job_id: int) -> Arguments:
    """`arguments`, with what the variables of the job that srun is part of add to the step's size."""
    if "ntasks" not in arguments.values:
        arguments = arguments.over(_from_variables(TASK_VARIABLES))
    if (gpus := _from_variables(GPU_VARIABLES)).values:
        # A step sees all of the job's GPUs anyway, so only a number that the script has changed asks for something.
        given = client.job(job_id).spec.env
        if any(os.environ.get(name) != given.get(name) for name in GPU_VARIABLES):
            arguments = arguments.over(gpus)
    values = arguments.values
    tasks, per_node = (requests.value_of(arguments, name, units.parse_count) for name in ("ntasks", "ntasks-per-node"))
    nodes = _node_count(arguments)
    lowered = requests.value_of(_from_variables(["SLURM_JOB_NUM_NODES"]), "nodes", units.parse_count)
    if lowered and lowered < nodes and not arguments.last_of("nodes", "nodelist", "nodefile"):
        nodes = min(lowered, tasks or lowered)
        arguments.set("nodes", str(nodes))
    if tasks and per_node and 0 < nodes * per_node < tasks:
        cause = f"which doesn't match the requested tasks {tasks} with the number of requested nodes {nodes}"
        warning = f"can't honor --ntasks-per-node set to {per_node} {cause}. Ignoring --ntasks-per-node."
        print(f"srun: Warning: {warning}", file=sys.stderr)
        del values["ntasks-per-node"]
    return arguments


def _node_count(arguments: Arguments) -> int:
    """The most nodes that a step could use, or 0 if that is not known."""
    if "nodes" in arguments.values:
        return requests.value_of(arguments, "nodes", lambda text: units.parse_count(text.rpartition("-")[2])) or 0
    names = requests.node_names(arguments, "nodelist") or expand(os.environ.get("SLURM_JOB_NODELIST", ""))
    return len(set(names).difference(requests.node_names(arguments, "exclude")))


def _within_job(client: Client, arguments: Arguments, job_id: int, program: api.Program) -> api.NewStep:
    if (first := requests.value_of(arguments, "relative", units.parse_seconds)) is not None:
        if not (rest := list(client.job(job_id).allocation)[first:]):
            raise Failure(f"Unable to create step for job {job_id}: it has no node number {first}.")
        tasks = requests.value_of(arguments, "ntasks", units.parse_count)
        arguments.set("nodelist", ",".join(rest[: _node_count(arguments) or None][:tasks]))
    if os.environ.get("SLURM_JOB_ID", str(job_id)) == str(job_id):
        arguments = _inherited(client, arguments, job_id)
    values, layout = arguments.values, requests.layout(COMMAND, arguments)
    if layout.most_nodes:
        held = client.job(job_id).allocation
        excluded = requests.node_names(arguments, "exclude")
        layout = layout.widest(cores for name, cores in held.items() if name not in excluded)
    gpus, in_all = requests.gpus_per_node(arguments, 1), arguments.last_of("gpus", "gpus-per-node", "gres") == "gpus"
    return api.NewStep(
        program=program,
        gpus=gpus if in_all else 0,
        gpus_per_node=0 if in_all else gpus,
        tasks=layout.tasks if "ntasks" in values else None,
        cores_per_task=layout.cores_per_task if "cpus-per-task" in values else None,
        nodes=layout.nodes,
        tasks_per_node=layout.tasks_per_node,
        only_nodes=requests.node_names(arguments, "nodelist"),
        excluded_nodes=requests.node_names(arguments, "exclude"),
        overlap=bool(arguments.last_of("overlap", "external-launcher")),
    )


def _forward_step(
    client: Client, job_id: int, arguments: Arguments, program: api.Program
) -> tuple[api.Program, "Relay | None"]:
    """A step that asks for X11 brings a display of its own. Any other gets its job's, if that has one."""
    if choice := forwarding.choice(arguments, Forwarding.ALL):
        name = os.urandom(8).hex()
        env = {**program.env, **forwarding.UNSET, x11.RELAY_VARIABLE: name}
        return replace(program, x11=choice, env=env), _relay(client, name)
    with suppress(NotAllowed, NotFound):  # Creating the step will say so.
        if "DISPLAY" in program.env and client.job(job_id).spec.x11:
            return replace(program, env={**program.env, **forwarding.UNSET}), None
    return program, None


def _relay(client: Client, name: str = "") -> "Relay":
    from packhorse.client.x11.relay import Relay

    return Relay(client, forwarding.display(), name)


def _program(arguments: Arguments, choices: Choices, exported: Mapping[str, str | None], *, timed: bool) -> api.Program:
    """If `timed`, --time is the step's own limit rather than its job's."""
    values, env = arguments.values, dict(exported)
    named = {USER_PROLOG: "task-prolog", USER_EPILOG: "task-epilog", "SLURM_CPUS_PER_TASK": "cpus-per-task"}
    env |= {variable: values[option] for variable, option in named.items() if option in values}
    if choices.terminal:
        env[streams.ROWS_VARIABLE], env[streams.COLUMNS_VARIABLE] = map(str, window_size())
    return api.Program(
        arguments=arguments.operands,
        env=env,
        workdir=choices.folder,
        stdin=choices.opened_by_tasks(0),
        stdout=choices.opened_by_tasks(1),
        stderr=choices.opened_by_tasks(2),
        append=choices.append,
        umask=limits.umask(),
        limits=inheritance.soft_limits(arguments),
        runtime=requests.value_of(arguments, "time", units.parse_limit) if timed else None,
        terminal=choices.terminal,
        name=values.get("job-name", ""),
        keeps_counts="preserve-env" in values,
        mpi=_mpi_offer(values.get("mpi", "")),
    )


def _mpi_offer(kind: str) -> pmi.Offer | None:
    secret = os.urandom(16).hex()
    if kind.startswith("pmix"):
        return pmi.Offer(secret, pmi=False)
    if kind == "pmi2":
        return pmi.Offer(secret, pmix=False)
    return None if kind == "none" else pmi.Offer(secret, automatic=True)


def _run_step(
    call: Invocation, job_id: int, request: api.NewStep, choices: Choices, signals: Signals, relay: "Relay | None"
) -> int:
    """Returns a status in the form of wait(2)."""
    client, hooks = call.client, Hooks(call, job_id)
    step_id = _create(call, job_id, request, signals)
    step, status = None, None
    try:
        with allocations.present(client, job_id, int(step_id)):
            step = client.step(job_id, step_id)
            if hooks.run("prolog", step.variables) and not signals.received:
                allow_more_descriptors()  # The tasks' limits have been read by now.
                if relay:
                    relay.cover_step(job_id, step)
                follower = Follower(call, job_id, step_id, step, Console(choices, step))
                client.start_step(job_id, step_id)
                kill = bool(int(call.arguments.values.get("kill-on-bad-exit", "0") or "1"))
                status = follower.run(signals, terminal=choices.terminal, kill_on_bad_exit=kill)
    finally:
        if status is None:
            with suppress(PackhorseError):
                client.cancel_step(job_id, step_id, force=True)
        if step:
            hooks.run("epilog", step.variables)
    return status or next(iter(signals.received), 256 if status is None else 0)


def _create(call: Invocation, job_id: int, request: api.NewStep, signals: Signals) -> str:
    waited, since = False, time.monotonic()
    for _ in signals.pauses():
        try:
            step_id = call.client.create_step(job_id, request).step_id
        except (InvalidRequest, NotAllowed, NotFound, WrongState) as error:
            raise Failure(f"Unable to create step for job {job_id}: {error}") from None
        if step_id:
            if waited:
                call.say(f"Step created for job {job_id}")
            return step_id
        call.check_patience(since, f"Unable to create step for job {job_id}")
        if not waited:
            call.say(f"Job {job_id} step creation temporarily disabled, retrying (Requested nodes are busy)")
        waited = True
    raise Failure(f"Cancelled pending job step with signal {signals.received[0]}", 128 + signals.received[0])


def _fill_closed_streams() -> None:
    """Or a connection to the head would take the number of one, and be read or written as that stream."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)

"""The `cluscfg` command."""

from packhorse.hpcpack import hpccred, layouts
from packhorse.hpcpack.syntax import Arguments, Subcommand
from packhorse.hpcpack.tool import connect, print_notes
from packhorse.model.api import Counts
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec import grammar
from packhorse.model.spec.states import JobState, NodeState


def _pairs(arguments: Arguments) -> dict[str, str | None]:
    try:
        return dict(map(grammar.parse_variable, arguments.operands))
    except ValueError as error:
        raise InvalidRequest(f"{error}.") from None


def _list_variables(arguments: Arguments) -> None:
    for name, value in sorted(connect(arguments).variables().items()):
        print(f"{name}={value}")


def _set_variables(arguments: Arguments) -> None:
    print_notes(connect(arguments).set_variables(_pairs(arguments)).notes)


def _list_parameters(arguments: Arguments) -> None:
    layouts.print_fields(dict(sorted(connect(arguments).parameters().items())))


def _set_parameters(arguments: Arguments) -> None:
    values = {name: value or "" for name, value in _pairs(arguments).items()}
    print_notes(connect(arguments).set_parameters(values).notes)


def _view(arguments: Arguments) -> None:
    cluster = connect(arguments).cluster()
    nodes = {state: [node for node in cluster.nodes if node.state is state] for state in NodeState}
    cores, busy = sum(node.cores for node in cluster.nodes), sum(node.busy_cores for node in cluster.nodes)
    idle = sum(node.cores - node.busy_cores for node in nodes[NodeState.ONLINE])
    listed = ("Configuring", "Queued", "Running", "Finishing", "Canceling", "Finished", "Failed", "Canceled")
    layouts.print_fields(
        {
            "Cluster name": cluster.name,
            "Total number of nodes": len(cluster.nodes),
            "Ready nodes": len(nodes[NodeState.ONLINE]),
            "Offline nodes": len(nodes[NodeState.OFFLINE]),
            "Draining nodes": len(nodes[NodeState.DRAINING]),
            "Drained nodes": len(nodes[NodeState.DRAINED]),
            "Unreachable nodes": len(nodes[NodeState.UNREACHABLE]),
            "Total number of cores": cores,
            "Idle cores": idle,
            "Busy cores": busy,
            "Offline cores": cores - busy - idle,
            "Total number of jobs": sum(cluster.jobs.values()),
            **{f"{state} jobs": cluster.jobs.get(JobState(state), 0) for state in listed},
            **{f"{state.capitalize()} tasks": getattr(cluster.tasks, state) for state in Counts.__struct_fields__[:3]},
        }
    )


SUBCOMMANDS = {
    "listenvs": Subcommand(_list_variables, "List the cluster-wide variables."),
    "setenvs": Subcommand(_set_variables, "Set cluster-wide variables; NAME= unsets one.", "NAME=VALUE..."),
    "listparams": Subcommand(_list_parameters, "List the cluster's parameters."),
    "setparams": Subcommand(_set_parameters, "Set parameters. They apply at once.", "NAME=VALUE..."),
    "view": Subcommand(_view, "Count nodes, cores, jobs and tasks."),
    "setcreds": hpccred.SUBCOMMANDS["setcreds"],
    "delcreds": hpccred.SUBCOMMANDS["delcreds"],
}

"""The cmdlets for nodes, parameters and cluster-wide variables."""

import time
from contextlib import suppress

from packhorse.client.calls import Client
from packhorse.hpcpack import selection
from packhorse.hpcpack.layouts import NODE_HEALTH
from packhorse.hpcpack.powershell.cmdlets import FIRST_BY_NAME, Call, Cmdlet, Parameter, Target, several, switch, write
from packhorse.hpcpack.powershell.jobs import is_like
from packhorse.hpcpack.powershell.objects import node_health, node_state, write_node
from packhorse.hpcpack.powershell.parameters import VARIABLE, merged, parameter_for
from packhorse.model import api
from packhorse.model.errors import InvalidRequest, NotFound, WrongState, suggestion
from packhorse.model.spec import grammar
from packhorse.model.spec.grammar import choice
from packhorse.model.spec.properties import properties
from packhorse.model.spec.settings import INERT_PARAMETERS, Settings
from packhorse.model.spec.states import NodeState

_POLL_SECONDS = 0.25
_SETTINGS = {known.name: known for known in properties(Settings).values()}


def _get_nodes(call: Call) -> None:
    values, client = call.values, call.client()
    nodes = client.nodes()
    names = selection.named(nodes, values.get("Name", ["*"]), wildcards_may_miss=True)
    if "GroupName" in values:
        names &= {name for group in values["GroupName"] for name in selection.in_group(nodes, group)}
    for node in nodes:
        facts = {"State": node_state(node), "HealthState": NODE_HEALTH[node.state], "Health": node_health(node)}
        if node.name in names and all(fact in values.get(name, [fact]) for name, fact in facts.items()):
            write_node(client, node)


def _set_node_state(call: Call) -> None:
    values, online = call.values, call.values["State"] == "Online"

    def change(client: Client, name: str) -> None:
        try:
            if online:
                client.bring_online(name)
            else:
                client.take_offline(name, api.NodeOutage(force=values.get("Force", False)))
        except WrongState as already:
            call.note([str(already)])

    def show(client: Client, name: str) -> None:
        while (node := client.node(name)).state is NodeState.DRAINING and not (online or values.get("Async")):
            time.sleep(_POLL_SECONDS)
        write_node(client, node)

    targets = call.targets or map(Target, sorted(selection.named(call.client().nodes(), values["Name"])))
    call.each(call.each(targets, change), show)  # All drain at once.


def _get_properties(call: Call) -> None:
    values, client = call.values, call.client()
    found: list[tuple[str, object, str]] = []
    if values.get("Parameter") or not values.get("Environment"):
        found += [(name, _typed(name, text), "Parameter") for name, text in sorted(client.parameters().items())]
    if values.get("Environment") or not values.get("Parameter"):
        found += [(name, text, "Environment") for name, text in sorted(client.variables().items())]
    names, patterns = [name for name, _, _ in found], values.get("Name", ["*"])
    for name, value, kind in found:
        if any(is_like(name, pattern) for pattern in patterns):
            write("HpcClusterProperty", {"Name": name, "Value": value, "Type": kind})
    for pattern in patterns:
        if not set(pattern) & set("*?") and not any(is_like(name, pattern) for name in names):
            raise NotFound(f"No cluster property {pattern!r} is set.{suggestion(pattern, names)}")


def _typed(name: str, text: str) -> object:
    """In PowerShell the text "False" is true, and "9" is above "10"."""
    known = _SETTINGS.get(name)
    with suppress(ValueError):
        if known and known.grammar in (grammar.BOOLEAN, grammar.INTEGER, grammar.NUMBER):
            return known.grammar.parse(text)
    return text


def _set_properties(call: Call) -> None:
    settings = {name: str(value) for name, value in call.values.items() if name in _SETTING_PARAMETERS}
    if not settings and "Environment" not in call.values:
        raise InvalidRequest("Nothing to change. Give -Environment or a cluster parameter.")
    if settings:
        call.note(call.client().set_parameters(settings).notes)
    if "Environment" in call.values:
        call.client().set_variables(merged(call.values["Environment"]))


def _as_text(parameter: Parameter) -> Parameter:
    """The head parses a parameter's value itself."""
    text = grammar.Grammar(parameter.grammar.form, str)
    return Parameter(text, parameter.help, parameter.type, joined=True)


_SETTING_PARAMETERS = dict.fromkeys(INERT_PARAMETERS, Parameter(grammar.TEXT, "Stored, but has no effect.")) | {
    name: _as_text(parameter_for(known)) for name, known in _SETTINGS.items()
}

CMDLETS = {
    "Get-HpcNode": Cmdlet(
        _get_nodes,
        "Get nodes.",
        {
            "Name": several("Only these, which may hold wildcards.", binding="Position = 0"),
            "GroupName": several("Only the members of these groups."),
            "State": several("Only those in these states.", choice(["Online", "Offline", "Draining", "Unreachable"])),
            "HealthState": several("Only those with this health.", choice(dict.fromkeys(NODE_HEALTH.values()))),
            "Health": several("Only those that the head hears from, or does not.", choice(["OK", "Unreachable"])),
        },
    ),
    "Set-HpcNodeState": Cmdlet(
        _set_node_state,
        "Bring nodes online, or take them offline and wait for their running tasks to end.",
        {
            "Name": several("The nodes, which may hold wildcards.", binding=FIRST_BY_NAME),
            "State": Parameter(choice(["Online", "Offline"]), "What they are to be.", binding="Mandatory = $true"),
            "Force": switch("Requeue their running tasks instead of waiting for them."),
            "Async": switch("Return while they are still Draining."),
        },
        "Node",
    ),
    "Get-HpcClusterProperty": Cmdlet(
        _get_properties,
        "Get the cluster's parameters and its cluster-wide variables.",
        {
            "Name": several("Only these, which may hold * and ?.", binding="Position = 0"),
            "Parameter": switch("Only parameters."),
            "Environment": switch("Only variables."),
        },
    ),
    "Set-HpcClusterProperty": Cmdlet(
        _set_properties,
        "Set parameters and cluster-wide variables. They apply at once.",
        {"Environment": several("Cluster-wide variables; NAME= unsets one.", VARIABLE), **_SETTING_PARAMETERS},
    ),
}

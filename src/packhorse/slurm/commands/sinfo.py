"""`sinfo`: lists nodes, in groups that look alike in the chosen columns."""

import pwd
from contextlib import suppress
from typing import NamedTuple

from packhorse.model import hostlists
from packhorse.model.api import NodeInfo, Reservation
from packhorse.model.spec import grammar
from packhorse.model.spec.values import BUILT_IN_GROUPS
from packhorse.slurm import columns, nodes, tool
from packhorse.slurm.columns import Column, Field, constant
from packhorse.slurm.options import SLURM_VERSION, Arguments, Failure
from packhorse.slurm.tables.sinfo import COMMAND
from packhorse.slurm.units import show_duration, show_moment

_STATE_FILTERS = {name.rstrip("*"): {code} for code, word in nodes.STATES.items() for name in (code, word)} | {
    "alloc": {"alloc", "mix"},
    "allocated": {"alloc", "mix"},
    "drain": {"drain", "drng"},
    "no_respond": {"down*"},
    "all": set(nodes.STATES),
    **{never: set() for never in ("comp", "completing", "fail", "future", "planned", "unk", "unknown")},
}


class Member(NamedTuple):
    partition: str
    node: NodeInfo
    state: str
    reservation: str


def _node_counts(row: list[Member], parts: int) -> str:
    states = {member.node.name: member.state for member in row}.values()
    busy = sum(state in ("alloc", "mix", "drng") for state in states)
    idle = sum(state in ("idle", "resv", "maint") for state in states)
    return "/".join(map(str, (busy, idle, len(states) - busy - idle, len(states))[:parts]))


def _core_counts(row: list[Member]) -> str:
    members = {member.node.name: member for member in row}.values()
    total, busy = sum(each.node.cores for each in members), sum(each.node.busy_cores for each in members)
    idle = sum(each.node.cores - each.node.busy_cores for each in members if each.state not in nodes.OUT_OF_SERVICE)
    return f"{busy}/{idle}/{total - busy - idle}/{total}"


def _names(row: list[Member]) -> list[str]:
    return sorted({member.node.name for member in row}, key=columns.natural)


def _marked_partition(row: list[Member]) -> str:
    return f"{row[0].partition}*" if row[0].partition == BUILT_IN_GROUPS[0] else row[0].partition


def _cores_per_socket(row: list[Member]) -> int:
    return row[0].node.cores // max(1, row[0].node.sockets)


def _outage_user_and_id(row: list[Member]) -> str:
    user = nodes.outage_user(row[0].node)
    with suppress(KeyError):
        return f"{user}({pwd.getpwnam(user).pw_uid})"
    return user


FIELDS = (
    Field("P", "Partition", "PARTITION", _marked_partition),
    Field("R", "PartitionName", "PARTITION", lambda row: row[0].partition),
    constant("a", "Available", "AVAIL", "up"),
    constant("l", "Time", "TIMELIMIT", "infinite"),
    Field("N", "NodeList", "NODELIST", lambda row: hostlists.fold(_names(row)), summary=True),
    Field("D", "Nodes", "NODES", lambda row: len(_names(row)), summary=True),
    Field("A", "NodeAI", "NODES(A/I)", lambda row: _node_counts(row, 2), summary=True),
    Field("F", "NodeAIOT", "NODES(A/I/O/T)", lambda row: _node_counts(row, 4), summary=True),
    Field("C", "CPUsState", "CPUS(A/I/O/T)", _core_counts, summary=True),
    Field("n", "NodeHost", "HOSTNAMES", lambda row: row[0].node.name),
    Field("t", "StateCompact", "STATE", lambda row: row[0].state),
    Field("T", "StateLong", "STATE", lambda row: nodes.STATES[row[0].state]),
    Field("E", "Reason", "REASON", lambda row: nodes.reason(row[0].node) or "none"),
    Field("u", "User", "USER", lambda row: nodes.outage_user(row[0].node)),
    Field("U", "UserLong", "USER", _outage_user_and_id),
    Field("H", "TimeStamp", "TIMESTAMP", lambda row: show_moment(row[0].node.outage_time, "Unknown")),
    Field("i", "Reservation", "RESERVATION", lambda row: row[0].reservation),
    Field("o", "NodeAddr", "NODE_ADDR", lambda row: row[0].node.name),
    Field("", "StateComplete", "STATECOMPLETE", lambda row: nodes.full_state(row[0].node, row[0].state).lower()),
    Field("", "AllocMem", "ALLOCMEM", lambda row: row[0].node.memory_mb - row[0].node.free_memory_mb),
    Field("c", "CPUs", "CPUS", lambda row: row[0].node.cores),
    Field("X", "Sockets", "SOCKETS", lambda row: row[0].node.sockets),
    Field("Y", "Cores", "CORES", _cores_per_socket),
    Field("z", "SocketCoreThread", "S:C:T", lambda row: f"{row[0].node.sockets}:{_cores_per_socket(row)}:1"),
    Field("m", "Memory", "MEMORY", lambda row: row[0].node.memory_mb),
    Field("e", "FreeMem", "FREE_MEM", lambda row: row[0].node.free_memory_mb),
    Field("f", "Features", "AVAIL_FEATURES", lambda row: nodes.features(row[0].node)),
    Field("b", "features_act", "ACTIVE_FEATURES", lambda row: nodes.features(row[0].node)),
    Field("G", "Gres", "GRES", lambda row: nodes.gres(row[0].node)),
    Field("", "GresUsed", "GRES_USED", lambda row: nodes.gres_used(row[0].node)),
    constant("s", "Size", "JOB_SIZE", "1-infinite"),
    constant("r", "Root", "ROOT", "no"),
    constant("h", "OverSubscribe", "OVERSUBSCRIBE", "NO"),
    constant("g", "Groups", "GROUPS", "all"),
    constant("d", "Disk", "TMP_DISK", 0),
    constant("w", "Weight", "WEIGHT", 1),
    constant("B", "MaxCPUsPerNode", "MAX_CPUS_PER_NODE", "UNLIMITED"),
    constant("I", "PriorityJobFactor", "PRIO_JOB_FACTOR", 1),
    constant("p", "PriorityTier", "PRIO_TIER", 1)._replace(aliases=("Priority",)),
    constant("L", "DefaultTime", "DEFAULTTIME", "n/a"),
    constant("M", "PreemptMode", "PREEMPT_MODE", "N/A"),
    constant("O", "CPUsLoad", "CPU_LOAD", "N/A"),
    constant("S", "AllocNodes", "ALLOCNODES", "all"),
    constant("v", "Version", "VERSION", SLURM_VERSION),
    constant("V", "Cluster", "CLUSTER", "N/A"),
    constant("Z", "Threads", "THREADS", 1),
    constant("", "Comment", "COMMENT", "(null)"),
    constant("", "Extra", "EXTRA", "(null)"),
    constant("", "Port", "PORT", 0),
)
_RESERVATION_FIELDS = (
    Field("n", "", "RESV_NAME", lambda each: each.name),
    Field("t", "", "STATE", lambda each: "ACTIVE" if nodes.is_active(each) else "INACTIVE"),
    Field("s", "", "START_TIME", lambda each: show_moment(each.start_time)),
    Field("e", "", "END_TIME", lambda each: show_moment(each.end_time)),
    Field(
        "d", "", "DURATION", lambda each: show_duration((each.end_time - each.start_time).total_seconds(), padded=True)
    ),
    Field("N", "", "NODELIST", lambda each: hostlists.fold(each.nodes)),
)


def main(words: list[str]) -> int:
    arguments = COMMAND.read(words)
    tool.show_ignored("sinfo", arguments)
    if arguments.operands:
        raise COMMAND.misuse(f"Unrecognized option: {arguments.operands[0]}")
    client = tool.connect(arguments)

    def lines() -> list[str]:
        if "reservation" not in arguments.values:
            return listing(arguments, nodes.in_order(client), client.reservations())
        layout = columns.parse("%#n  %.8t  %.19s  %.19e  %.11d  %N", _RESERVATION_FIELDS)
        return columns.render(layout, client.reservations(), header="noheader" not in arguments.values)

    return tool.print_listing(arguments, client, lines)


def listing(arguments: Arguments, known: list[NodeInfo], reservations: list[Reservation]) -> list[str]:
    values = arguments.values
    layout = columns.chosen(arguments, FIELDS, _default_format(arguments))
    members = _members(arguments, known, reservations)
    rows = [[member] for member in members] if "Node" in values else _grouped(members, layout)
    columns.sort(rows, values.get("sort", "N" if "Node" in values else ""), FIELDS)
    return columns.render(layout, rows, header="noheader" not in values)


def _default_format(arguments: Arguments) -> str:
    long = "long" in arguments.values
    if "summarize" in arguments.values:
        return "%#P %.5a %.10l %.16F %N"
    if "list-reasons" in arguments.values:
        return "%20E %12U %19H %6t %N" if long else "%20E %9u %19H %N"
    if "Node" in arguments.values:
        return "%#N %.6D %.#P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E" if long else "%#N %.6D %.#P %6t"
    return "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N" if long else "%#P %.5a %.10l %.6D %.6t %N"


def _members(arguments: Arguments, known: list[NodeInfo], reservations: list[Reservation]) -> list[Member]:
    values, states = arguments.values, _states(arguments)
    names = set(nodes.expand(values.get("nodes", "").lower()))
    groups = grammar.NAMES.parse(values.get("partition", "").lower())
    hidden = () if "all" in values else BUILT_IN_GROUPS[1:]
    return [
        Member(partition, node, state, next((each.name for each in nodes.covering(node, reservations)), ""))
        for partition, members in nodes.partitions(known).items()
        if (partition.lower() in groups if groups else partition not in hidden)
        for node in members
        if (not names or node.name in names) and (state := nodes.state(node, reservations)) in states
    ]


def _states(arguments: Arguments) -> set[str]:
    values = arguments.values
    states = set(nodes.OUT_OF_SERVICE if "list-reasons" in values else nodes.STATES)
    if "states" in values:
        names = grammar.NAMES.parse(values["states"].lower())
        if unknown := set(names) - _STATE_FILTERS.keys():
            raise Failure(f"Invalid node state specified: {min(unknown)}. Valid states: {','.join(_STATE_FILTERS)}")
        states = {state for name in names for state in _STATE_FILTERS[name]}
    if "dead" in values:
        states &= {"down*"}
    return states - {"down*"} if "responding" in values else states


def _grouped(members: list[Member], layout: list[Column]) -> list[list[Member]]:
    telling = [column.field.get for column in layout if not column.field.summary]
    rows: dict[tuple[object, ...], list[Member]] = {}
    for member in members:
        rows.setdefault(tuple(get([member]) for get in telling), []).append(member)
    return list(rows.values())

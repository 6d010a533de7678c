"""The listings of `sacctmgr`. A user's limits are its own quota, which holds in all of its projects together."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from packhorse.client import templates
from packhorse.client.calls import Client
from packhorse.model.quotas import PROJECT, USER, Quota
from packhorse.model.spec import grammar
from packhorse.slurm import tool
from packhorse.slurm.accounting import table
from packhorse.slurm.accounting.as_json import TRES_IDS
from packhorse.slurm.accounting.associations import Associations
from packhorse.slurm.accounting.limits import cap, show_tres
from packhorse.slurm.accounting.table import Field
from packhorse.slurm.options import Arguments, unsupported

_DEFAULTS = {
    "users": "User,DefaultAccount,AdminLevel",
    "accounts": "Account,Description,Organization",
    "associations": "Cluster,Account,User,Partition,Share,Priority,GrpJobs,GrpTRES,GrpSubmit,GrpWall,GrpTRESMins,"
    "MaxJobs,MaxTRES,MaxTRESPerNode,MaxSubmit,MaxWall,MaxTRESMins,QOS,DefaultQOS,GrpTRESRunMins",
    "qos": "Name,Priority,GrpTRES,GrpJobs,MaxTRES,MaxWall",
    "clusters": "Cluster,ControlHost,ControlPort,RPC,Share,GrpJobs,GrpTRES,GrpSubmit,MaxJobs,MaxTRES,MaxSubmit,MaxWall,"
    "QOS,DefaultQOS",
    "tres": "Type,Name%15,ID",
}
_WITH_ASSOCIATIONS = {
    "users": "Cluster,Account,Partition,Share,Priority,MaxJobs,MaxNodes,MaxCPUs,MaxSubmit,MaxWall,MaxCPUMins,QOS,"
    "DefaultQOS",
    "accounts": "Cluster,ParentName,User,Share,Priority,GrpJobs,GrpNodes,GrpCPUs,GrpMem,GrpSubmit,GrpWall,GrpCPUMins,"
    "MaxJobs,MaxNodes,MaxCPUs,MaxSubmit,MaxWall,MaxCPUMins,QOS,DefaultQOS",
}


class _Line(NamedTuple):
    account: str = ""
    user: str = ""
    quota: Quota = Quota()
    name: str = ""
    """Of a QOS or a TRES."""
    type: str = ""
    id: int | None = None


def _fields(cluster: str, qos: Sequence[str]) -> list[Field]:
    titles = {"DefaultAccount": "Def Acct", "AdminLevel": "Admin", "DefaultQOS": "Def QOS"}
    unset = table.blank(
        "DefaultAccount:10 AdminLevel:9 DefaultQOS:9 Partition:10 Priority:10 ParentName:10 GrpSubmit:9 GrpWall:11 "
        "GrpNodes:8 GrpTRESRunMins:13 MaxTRES:13 MaxTRESPerNode:14 MaxSubmit:9 MaxSubmitJobs:9 MaxWall:11 "
        "MaxTRESMins:13 MaxNodes:8 MaxCPUs:8 MaxCPUMins:11 MaxTRESPU:13 MaxJobsPU:9 MaxSubmitPU:11 MaxTRESPerUser:13 "
        "MaxJobsPerUser:9 Flags:20 ControlHost:15 ControlPort:12 RPC:5"
    )
    return [
        Field("Cluster", 10, lambda line: cluster),
        Field("Account", 10, lambda line: line.account),
        Field("User", 10, lambda line: line.user),
        Field("Name", 10, lambda line: line.name),
        Field("Type", 8, lambda line: line.type),
        Field("ID", 6, lambda line: line.id),
        Field("Description", 20, lambda line: line.account, "Descr"),
        Field("Organization", 20, lambda line: line.account, "Org"),
        Field("Share", 9, lambda line: 1),
        Field("Fairshare", 9, lambda line: 1, "Share"),
        Field("QOS", 20, lambda line: ",".join(qos)),
        Field("GrpJobs", 7, lambda line: None if line.user else cap(line.quota, "jobs")),
        Field("MaxJobs", 7, lambda line: cap(line.quota, "jobs") if line.user else None),
        Field("GrpTRES", 13, lambda line: show_tres(line.quota, "grptres")),
        Field("GrpTRESMins", 13, lambda line: show_tres(line.quota, "grptresmins")),
        Field("GrpCPUs", 8, lambda line: cap(line.quota, "cores")),
        Field("GrpMem", 7, lambda line: cap(line.quota, "memory_mb")),
        Field("GrpCPUMins", 11, lambda line: cap(line.quota, "core_hours")),
        *(field._replace(title=titles.get(field.name, "")) for field in unset),
    ]


def show(client: Client, arguments: Arguments, typed: str, words: Sequence[str]) -> None:
    entity = next((name for name in _DEFAULTS if typed and name.startswith(typed.lower())), None)
    if entity is None:
        raise unsupported(f"Listing {typed}", f"These can be listed: {', '.join(_DEFAULTS)}.")
    conditions, expanded = _conditions(entity, words), "associations" in arguments.values
    expanded = entity in _WITH_ASSOCIATIONS and (expanded or "withassoc" in map(str.lower, words))
    default = f"{_DEFAULTS[entity]},{_WITH_ASSOCIATIONS[entity]}" if expanded else _DEFAULTS[entity]
    cluster, qos = tool.cluster_name(client), [each.template.name for each in templates.list_templates(client)]
    columns = table.chosen(",".join(conditions.pop("format", ())) or default, _fields(cluster, qos))
    if entity == "qos":
        lines = [_Line(name=name) for name in qos]
    elif entity == "tres":
        lines = [_Line(type=key.split("/")[0], name=key.partition("/")[2], id=id_) for key, id_ in TRES_IDS.items()]
    elif entity == "clusters":
        lines = [_Line()]
    else:
        lines = list(_people(Associations(client), entity, expanded, conditions.get("user", ())))
    for key, names in conditions.items():
        allowed = {name.lower() for name in names}
        lines = [line for line in lines if (cluster if key == "cluster" else getattr(line, key)).lower() in allowed]
    table.print_rows(columns, (line for line in lines if any(column.get(line) for column in columns)), arguments)


def _conditions(entity: str, words: Sequence[str]) -> dict[str, list[str]]:
    own = {"users": "user", "accounts": "account", "clusters": "cluster", "associations": "user"}.get(entity, "name")
    conditions: dict[str, list[str]] = {}
    for word in (word for word in words if word.lower() not in ("where", "withassoc", "tree")):
        key, equals, value = word.partition("=")
        key = key.lower().removesuffix("s") if equals else "name"
        if key not in ("name", "user", "account", "cluster", "format"):
            raise unsupported(f"The condition {word}", "Name, User, Account, Cluster and Format can be given.")
        conditions.setdefault(own if key == "name" else key, []).extend(grammar.NAMES.parse(value if equals else word))
    return conditions


def _people(known: Associations, entity: str, expanded: bool, named_users: Sequence[str]) -> Iterator[_Line]:
    """Any account of the system may run jobs, so a user that is named is listed even if it never has."""
    if entity != "users":
        yield from (_Line(project, quota=known.quota(PROJECT + project)) for project in known.projects)
    if entity != "accounts" or expanded:
        for user in sorted({*known.users, *named_users}):
            projects = known.projects_of(user) if expanded or entity == "associations" else []
            yield from (_Line(project, user, known.quota(USER + user)) for project in projects or [""])

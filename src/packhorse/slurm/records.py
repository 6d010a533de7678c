"""What `scontrol show` prints: records of Key=value, in Slurm's order and under its names."""

import os
from collections import Counter
from datetime import UTC, datetime

from packhorse.client.calls import Client
from packhorse.model import hostlists
from packhorse.model.api import NodeInfo, Reservation
from packhorse.model.arrays import MAX_ELEMENTS
from packhorse.model.spec import grammar
from packhorse.model.spec.specs import show_command
from packhorse.model.templates.template import DEFAULT as DEFAULT_TEMPLATE
from packhorse.slurm import dependencies, extras, ids, jobs, nodes, tool
from packhorse.slurm.columns import printable
from packhorse.slurm.jobs import Job
from packhorse.slurm.options import SLURM_VERSION, Arguments, Failure
from packhorse.slurm.units import show_duration, show_megabytes, show_moment

Record = list[dict[str, object]]
"""A dictionary for each line. None leaves a key out, and empty text is shown as (null)."""


def show(record: Record, *, one_line: bool) -> str:
    lines = [" ".join(_setting(key, value) for key, value in line.items() if value is not None) for line in record]
    return " ".join(filter(None, lines)) if one_line else "\n   ".join(filter(None, lines)) + "\n"


def _setting(key: str, value: object) -> str:
    # Programs split a node's AllocTRES at its commas, and Slurm leaves that of an idle node empty.
    return f"{key}={printable(str(value)) or ('' if key == 'AllocTRES' else '(null)')}"


def configuration(client: Client) -> list[str]:
    own = {"MaxArraySize": MAX_ELEMENTS + 1, "MinJobAge": f"{jobs.MIN_JOB_AGE} sec", "SLURM_VERSION": SLURM_VERSION}
    values = sorted(
        {**client.parameters(), **own, "ClusterName": tool.cluster_name(client)}.items(),
        key=lambda item: item[0].lower(),
    )
    lines = (f"{name:<23} = {value or '(null)'}" for name, value in values)
    return [f"Configuration data as of {show_moment(datetime.now(UTC))}", *lines]


def of_jobs(client: Client, name: str) -> list[Record]:
    found = ids.find(client, name) if name else jobs.fetch(client, Arguments(), frozenset(jobs.STATES))
    if name and not found:
        raise Failure("slurm_load_jobs error: Invalid job id specified", bare=True)
    return [_job(Job(info, client)) for info in found]


def of_nodes(client: Client, names: str) -> list[Record]:
    known, reservations = {node.name: node for node in nodes.in_order(client)}, client.reservations()
    wanted = nodes.expand(names.lower()) or list(known)
    for name in wanted:
        if name not in known:
            raise Failure(f"Node {name} not found", bare=True)
    return [_node(known[name], reservations) for name in wanted]


def of_partitions(client: Client, name: str) -> list[Record]:
    found = [each for each in nodes.partitions(nodes.in_order(client)).items() if name.lower() in ("", each[0].lower())]
    if not found:
        raise Failure(f"Partition {name} not found", bare=True)
    return [
        [
            {"PartitionName": group},
            {"AllowGroups": "ALL", "AllowAccounts": "ALL", "AllowQos": "ALL"},
            {"AllocNodes": "ALL", "Default": "YES" if group == jobs.DEFAULT_PARTITION else "NO"},
            {"DefaultTime": "NONE", "MaxNodes": "UNLIMITED", "MaxTime": "UNLIMITED"},
            {"Nodes": hostlists.fold(node.name for node in members)},
            {"State": "UP", "TotalCPUs": sum(node.cores for node in members), "TotalNodes": len(members)},
        ]
        for group, members in found
    ]


def of_licenses(client: Client, name: str) -> list[Record]:
    used = Counter[str]()
    for info in jobs.fetch(client, Arguments(), jobs.LIVE_STATES):
        if units := sum(info.allocation.values()):
            used.update({each: count or units for each, count in grammar.license_counts(info.spec.licenses).items()})
            used.update({each: count * info.counts.running for each, count in info.spec.consumables.items()})
    return [
        [
            {"LicenseName": each},
            {"Total": total, "Used": used[each], "Free": max(0, total - used[each]), "Remote": "no"},
        ]
        for each, total in grammar.COUNTS.parse(client.parameters()["Licenses"].lower()).items()
        if name.lower() in ("", each)
    ]


def of_steps(client: Client, name: str) -> list[Record]:
    found = [step for step in client.running_steps() if name in ("", str(step.job_id), f"{step.job_id}.{step.id}")]
    if name and not found:
        raise Failure(f"Job step {name} not found", bare=True)
    return [
        [
            {
                "StepId": f"{step.job_id}.{step.id}",
                "StartTime": show_moment(step.start_time),
                "TimeLimit": show_duration(step.runtime, padded=True),
            },
            {"State": "RUNNING", "NodeList": hostlists.fold(step.nodes)},
            {"Nodes": len(step.nodes), "Tasks": step.tasks, "Name": step.name},
        ]
        for step in found
    ]


def of_reservations(client: Client, name: str) -> list[Record]:
    found = [each for each in client.reservations() if name in ("", each.name)]
    if name and not found:
        raise Failure(f"Reservation {name} not found", bare=True)
    return [
        [
            {
                "ReservationName": each.name,
                "StartTime": show_moment(each.start_time),
                "EndTime": show_moment(each.end_time),
                "Duration": show_duration((each.end_time - each.start_time).total_seconds(), padded=True),
            },
            {
                "Nodes": hostlists.fold(each.nodes),
                "NodeCnt": len(each.nodes),
                "Flags": "MAINT,SPEC_NODES" if each.maintenance else "SPEC_NODES",
            },
            {"Users": ",".join(each.users), "State": "ACTIVE" if nodes.is_active(each) else "INACTIVE"},
        ]
        for each in found
    ]


def _node(node: NodeInfo, reservations: list[Reservation]) -> Record:
    reason = nodes.reason(node)
    if reason and node.outage_time:
        reason += f" [{nodes.outage_user(node)}@{show_moment(node.outage_time)}]"
    return [
        {"NodeName": node.name, "CoresPerSocket": node.cores // max(1, node.sockets)},
        {"CPUAlloc": node.busy_cores, "CPUEfctv": node.cores, "CPUTot": node.cores},
        {"AvailableFeatures": nodes.features(node)},
        {"ActiveFeatures": nodes.features(node)},
        {"Gres": nodes.gres(node)},
        {"NodeHostName": node.name},
        {"RealMemory": node.memory_mb, "AllocMem": node.memory_mb - node.free_memory_mb, "Sockets": node.sockets},
        {"State": nodes.full_state(node, nodes.state(node, reservations))},
        {"Partitions": ",".join(node.groups)},
        {"CfgTRES": _tres(node.cores, node.memory_mb, len(node.gpus))},
        {"AllocTRES": _tres(node.busy_cores, node.memory_mb - node.free_memory_mb, nodes.gpus_used(node))},
        {"Reason": reason or None},
    ]


def _tres(cores: int, megabytes: int, gpus: float) -> str:
    amounts = {"cpu": cores, "mem": megabytes and show_megabytes(megabytes), "gres/gpu": gpus and f"{gpus:g}"}
    return ",".join(f"{name}={amount}" for name, amount in amounts.items() if amount)


def _job(job: Job) -> Record:
    info, spec, task, element = job.info, job.spec, job.task, job.info.element
    since = info.suspension and info.suspension.since
    memory = "MinMemoryCPU" if spec.process_memory else "MinMemoryNode"
    return [
        {
            "JobId": info.id,
            "ArrayJobId": element and element.array_id,
            "ArrayTaskId": job.shown_indices if job.is_folded else element and element.index,
            "ArrayTaskThrottle": element and element.limit,
            "JobName": spec.name,
        },
        {"UserId": f"{info.run_as}({job.user_id})", "GroupId": "{}({})".format(*jobs.group(job))},
        {
            "Priority": 0 if info.hold else spec.priority,
            "Nice": spec.nice,
            "Account": spec.project,
            "QOS": "" if spec.template == DEFAULT_TEMPLATE else spec.template,
            "WCKey": spec.custom_properties.get("wckey"),
        },
        {"JobState": job.state, "Reason": job.reason, "Dependency": dependencies.show(info)},
        {
            "Requeue": int(task.is_rerunnable) if task.command else None,
            "Restarts": info.restarts,
            "BatchFlag": int(not task.allocation_only) if task.command else None,
            "ExitCode": f"{info.exit_status >> 8}:{info.exit_status & 127}",
        },
        {
            "RunTime": show_duration(job.seconds, padded=True),
            "TimeLimit": show_duration(spec.runtime, padded=True),
            "TimeMin": show_duration(spec.min_runtime, padded=True) if spec.min_runtime else "N/A",
        },
        {"SubmitTime": show_moment(info.submit_time, "Unknown")},
        {
            "StartTime": show_moment(job.start, "Unknown"),
            "EndTime": show_moment(job.end, "Unknown"),
            "Deadline": show_moment(spec.deadline),
        },
        {"SuspendTime": show_moment(datetime.fromtimestamp(since, UTC) if since else None, "None")},
        {"Partition": ",".join(job.partitions)},
        {"ReqNodeList": hostlists.fold(spec.requested_nodes), "ExcNodeList": hostlists.fold(spec.excluded_nodes)},
        {"NodeList": job.node_list},
        {"BatchHost": next(iter(job.nodes), None)},
        {
            "NumNodes": job.node_count,
            "NumCPUs": job.cores,
            "NumTasks": job.layout.tasks,
            "CPUs/Task": job.layout.cores_per_task,
        },
        {"TRES": jobs.tres(job)},
        {memory: show_megabytes(spec.process_memory or spec.node_memory)},
        {"Features": spec.constraint},
        {"Reservation": spec.reservation or None},
        {"OverSubscribe": "NO" if spec.exclusive else "OK", "Licenses": ",".join(spec.licenses) or None},
        {"Command": show_command(task.command)},
        {"WorkDir": task.workdir},
        {"Comment": spec.comment or None},
        {"StdErr": job.stream(task.stderr)},
        {"StdIn": job.stream(task.stdin or os.devnull)},
        {"StdOut": job.stream(task.stdout)},
        {"TresPerNode": job.gres},
        {
            "MailUser": spec.email_address or None,
            "MailType": extras.show_mail_types(spec) or None,
        },
    ]

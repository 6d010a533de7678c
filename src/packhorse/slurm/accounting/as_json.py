"""`sacct --json`, with the names and nesting of Slurm 22.05. What Packhorse does not keep is left out."""

import json
import signal
from collections.abc import Iterable, Mapping
from datetime import datetime
from textwrap import indent
from typing import Any

from packhorse.model import hostlists
from packhorse.model.usage import ResourceUsage
from packhorse.slurm.accounting.entries import Entry, JobEntry, StepEntry, elapsed, waiting_indices
from packhorse.slurm.options import SLURM_VERSION

TRES_IDS = {"cpu": 1, "mem": 2, "node": 4, "billing": 5, "fs/disk": 6, "gres/gpu": 1001}


def print_jobs(jobs: Iterable[tuple[JobEntry, list[Entry]]], cluster: str) -> None:
    """A job at a time, so that a long history takes no more memory than a short one."""
    version = dict(zip(("major", "minor", "micro"), map(int, SLURM_VERSION.split(".")), strict=True))
    meta = {"plugin": {"type": "openapi/dbv0.0.38"}, "Slurm": {"version": version, "release": SLURM_VERSION}}
    print(f'{{\n  "meta": {json.dumps(meta)},\n  "errors": [],\n  "jobs": [', end="")
    for count, (job, lines) in enumerate(jobs):
        print("," if count else "", indent(json.dumps(_job(job, lines, cluster), indent=2), "    "), sep="\n", end="")
    print("\n  ]\n}")


def _job(job: JobEntry, lines: list[Entry], cluster: str) -> dict[str, Any]:
    spec, info, element = job.spec, job.job.info, job.job.info.element
    cores, gpus, megabytes, nodes = job.asked
    indices = waiting_indices(info)
    limit = int(-(-spec.runtime // 60)) if spec.runtime else None
    return {
        "account": spec.project,
        "allocation_nodes": len(job.nodes),
        "array": {
            "job_id": element.array_id if element else 0,
            "limits": {"max": {"running": {"tasks": (element and element.limit) or 0}}},
            "task": indices or None,
            "task_id": element.index if element and not indices else None,
        },
        "association": {"account": spec.project, "cluster": cluster, "partition": None, "user": info.run_as},
        "cluster": cluster,
        "comment": {"administrator": None, "job": spec.comment or None, "system": None},
        "constraints": spec.constraint,
        "derived_exit_code": _exit_code(job.account.step_status),
        "exit_code": _exit_code(job.status),
        "group": job.group and job.group[0],
        "job_id": info.id,
        "kill_request_user": job.account.stopped_by if job.state == "CANCELLED" else None,
        "name": job.name,
        "nodes": hostlists.fold(job.nodes) or "None assigned",
        "partition": ",".join(job.job.partitions),
        "priority": spec.priority,
        "qos": spec.template,
        "required": {"CPUs": cores, "memory": spec.node_memory or megabytes},
        "reservation": {"name": spec.reservation},
        "state": {"current": job.state, "reason": job.reason},
        "steps": [_step(line) for line in lines if isinstance(line, StepEntry)],
        "time": _times(job) | {"eligible": _epoch(job.eligible), "submission": _epoch(job.submit), "limit": limit},
        "tres": {
            "allocated": _held(job),
            "requested": _tres({"cpu": cores, "mem": megabytes, "node": nodes, "gres/gpu": gpus}),
        },
        "user": info.run_as,
        "wckey": {"wckey": spec.custom_properties.get("wckey") or "", "flags": []},
        "working_directory": job.account.workdir,
    }


def _step(entry: StepEntry) -> dict[str, Any]:
    step, used, most = entry.step, entry.used, entry.step.largest or ResourceUsage()
    figures = {"max": (most, 1), "average": (used, step.ranks), "total": (used, 1)}
    taken_in = {
        name: {"cpu": int(each.cpu_seconds * 1000), "mem": each.peak_memory_kb * 1024, "fs/disk": each.read_bytes}
        for name, (each, _) in figures.items()
    }
    return {
        "exit_code": _exit_code(entry.status),
        "nodes": {"list": list(step.nodes), "count": len(step.nodes), "range": hostlists.fold(step.nodes)},
        "state": entry.state,
        "step": {
            "job_id": entry.parent.job.info.id,
            "id": int(step.id) if step.id.isdecimal() else step.id,
            "name": step.name,
        },
        "tasks": {"count": step.ranks},
        "time": _times(entry),
        "tres": {
            "allocated": _held(entry),
            "requested": {name: _tres(taken_in[name], ranks) for name, (_, ranks) in figures.items()},
            "consumed": {
                name: _tres({"fs/disk": each.written_bytes}, ranks) for name, (each, ranks) in figures.items()
            },
        },
    }


def _times(entry: Entry) -> dict[str, Any]:
    used = entry.used
    spent = {"system": used.kernel_seconds, "user": used.user_seconds, "total": used.cpu_seconds}
    return {
        "elapsed": elapsed(entry),
        "start": _epoch(entry.start),
        "end": _epoch(entry.end),
        "suspended": int(entry.suspended),
        **{name: {"seconds": int(time), "microseconds": int(time % 1 * 1e6)} for name, time in spent.items()},
    }


def _held(entry: Entry) -> list[dict[str, Any]]:
    amounts = {"cpu": entry.cores, "mem": entry.megabytes, "node": entry.node_count, "gres/gpu": entry.gpus}
    return _tres(amounts) if entry.start else []


def _tres(amounts: Mapping[str, float], ranks: int = 1) -> list[dict[str, Any]]:
    return [
        {"type": key.partition("/")[0], "name": key.partition("/")[2] or None, "id": TRES_IDS[key], "count": n}
        for key, n in (amounts if ranks == 1 else {key: total // ranks for key, total in amounts.items()}).items()
        if amounts[key]
    ]


def _exit_code(status: int) -> dict[str, Any]:
    if number := status & 127:
        name = signal.strsignal(number) if number < signal.NSIG else f"Unknown signal {number}"
        return {"status": "SIGNALED", "return_code": None, "signal": {"signal_id": number, "name": name}}
    return {"status": "ERROR" if status else "SUCCESS", "return_code": status >> 8}


def _epoch(moment: datetime | None) -> int:
    return int(moment.timestamp()) if moment else 0

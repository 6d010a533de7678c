"""The properties of the objects that the cmdlets return."""

from datetime import datetime

from packhorse.client.calls import Client
from packhorse.hpcpack import layouts
from packhorse.hpcpack.powershell.cmdlets import head_of, write
from packhorse.hpcpack.powershell.parameters import name_of
from packhorse.model.api import Counts, JobInfo, NodeInfo, Result, TaskInfo
from packhorse.model.spec import grammar
from packhorse.model.spec.properties import Property, properties
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.model.spec.states import NodeState
from packhorse.model.spec.values import Resources

_AS_SHOWN = ("Command Line", "State", "Exit Code", "Error Message", "Output", "Start Time", "End Time")
"""The fields of `task view` that a task's object has too, without the space."""


def write_job(client: Client, job: JobInfo) -> None:
    status = {
        "State": job.state,
        "Owner": job.owner,
        "UserName": job.run_as,
        "Template": job.spec.template,
        **{name: read(job) for name, read in layouts.JOB_STATUS.items()},
        "AllocatedNodes": list(job.used_nodes),
        "CurrentAllocation": sum(job.allocation.values()),
        "NumberOfTasks": job.counts.total,
        **{f"{state.capitalize()}Tasks": getattr(job.counts, state) for state in Counts.__struct_fields__},
        "Scheduler": head_of(client),
    }
    write("HpcJob", {"Id": job.id, **_properties(job.spec), **_size(job.spec.resources or Resources()), **status})


def write_task(client: Client, task: TaskInfo, subtask: Result | None = None) -> None:
    shown, run, spec = layouts.task_fields(task, subtask), subtask or task.result, task.spec
    identity = {"JobId": task.job_id, "TaskId": task.id, "SubTaskId": subtask and subtask.subtask_id}
    status = {
        "Name": shown["Task Name"],
        "IsRerunnable": spec.is_rerunnable,
        "Rerunnable": spec.is_rerunnable,
        "StartValue": spec.sweep and spec.sweep.start,
        "EndValue": spec.sweep and spec.sweep.end,
        "IncrementValue": spec.sweep and spec.sweep.step,
        **{key.replace(" ", ""): shown[key] for key in _AS_SHOWN},
        "AllocatedNodes": list(run.nodes) if run else [],
        "RequeueCount": task.requeue_count,
        "Scheduler": head_of(client),
    }
    write(
        "HpcTask", {"Id": shown["Task Id"], **identity, **_properties(spec), **_size(layouts.size_of(spec)), **status}
    )


def write_node(client: Client, node: NodeInfo) -> None:
    write(
        "HpcNode",
        {
            **dict.fromkeys(("Id", "Name", "NetBiosName"), node.name),
            "NodeState": node_state(node),
            "HealthState": layouts.NODE_HEALTH[node.state],
            "NodeHealth": node_health(node),
            "Reason": node.reason,
            "Groups": ",".join(node.groups),
            "ProcessorCores": node.cores,
            "BusyCores": node.busy_cores,
            "Sockets": node.sockets,
            "Memory": node.memory_mb,
            "Gpus": len(node.gpus),
            "Scheduler": head_of(client),
        },
    )


def node_state(node: NodeInfo) -> NodeState:
    """HPC Pack has no Drained, and its scripts wait for Offline."""
    return NodeState.OFFLINE if node.state is NodeState.DRAINED else node.state


def node_health(node: NodeInfo) -> str:
    return "Unreachable" if node.state is NodeState.UNREACHABLE else "OK"


def _properties(spec: JobSpec | TaskSpec) -> dict[str, object]:
    """Each under its own name, and under that of its parameter."""
    known = [
        each for field, each in properties(type(spec)).items() if field not in ("resources", "sweep", "inputs", "grid")
    ]
    values = {name: _typed(each, spec) for each in known for name in (each.name, name_of(each))}
    return values | {"RunTime": grammar.show_run_time(spec.runtime)}


def _typed(known: Property, spec: JobSpec | TaskSpec) -> object:
    value = getattr(spec, known.field)
    if known.grammar in (grammar.VARIABLES, grammar.CUSTOM_PROPERTIES):
        return [f"{name}={text or ''}" for name, text in value.items()]
    is_plain = value is None or isinstance(value, int | float | tuple | datetime)
    return value if is_plain and known.grammar is not grammar.PRIORITY else known.show(spec)


def _size(asked: Resources) -> dict[str, object]:
    return {"UnitType": asked.unit, f"Min{asked.unit}s": asked.min, f"Max{asked.unit}s": asked.max}

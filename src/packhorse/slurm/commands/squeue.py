"""`squeue`: lists jobs."""

import math
from collections.abc import Iterator
from copy import copy
from typing import Any

from packhorse.client.calls import Client
from packhorse.model.api import JobInfo
from packhorse.model.spec import grammar
from packhorse.slurm import columns, ids, jobs, tool, units
from packhorse.slurm.commands.squeue_fields import FIELDS, MEMORY_IN_MEGABYTES, STEP_FIELDS, Step
from packhorse.slurm.jobs import Job
from packhorse.slurm.options import Arguments, Failure
from packhorse.slurm.tables.squeue import COMMAND

_VIEWS = {
    "steps": ("%.15i %.8j %.9P %.8u %.9M %N", "P,i"),
    "start": ("%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R", "S"),
    "long": ("%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R", "P,t,-Q"),
    None: ("%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R", "P,t,-Q"),
}
"""The usual format and order, by the option that chooses them."""


def main(words: list[str]) -> int:
    typed, usual = COMMAND.typed(words), COMMAND.from_variables()
    if typed.last_of("long", "start", "steps"):  # These choose the columns too.
        usual.values = {name: value for name, value in usual.values.items() if name.lower() != "format"}
    arguments = COMMAND.checked(typed.over(usual))
    tool.show_ignored("squeue", arguments)
    values = arguments.values
    if arguments.operands:  # The values of -j and -s are optional, so `-j 7` leaves an operand.
        if not (option := "jobs" if "jobs" in values else arguments.last_of("steps")):
            raise COMMAND.misuse(f"Unrecognized option: {arguments.operands[0]}")
        values[option] = ",".join([values[option], *arguments.operands])
    fields = STEP_FIELDS if "steps" in values else FIELDS
    if "noconvert" in values and fields is FIELDS:
        fields = (*FIELDS, MEMORY_IN_MEGABYTES)
    usual_format, usual_order = _VIEWS[next((view for view in _VIEWS if view in values), None)]
    layout = columns.chosen(arguments, fields, usual_format)
    named = values.get("states", "pending" if "start" in values else None)
    states = jobs.LIVE_STATES if named is None else jobs.parse_states(named)
    client = tool.connect(arguments)

    def lines() -> list[str]:
        found = _chosen(client, arguments, states)
        rows: list[Any] = _steps(client, arguments, found) if "steps" in values else _rows(arguments, found)
        columns.sort(rows, values.get("sort", usual_order), fields)
        return columns.render(layout, rows, header="noheader" not in values)

    return tool.print_listing(arguments, client, lines)


def _chosen(client: Client, arguments: Arguments, states: frozenset[str]) -> list[Job]:
    values = arguments.values
    templates, licenses = (set(grammar.NAMES.parse(values.get(name, "").lower())) for name in ("qos", "licenses"))
    over, under = (_seconds(arguments, name) for name in ("running-over", "running-under"))
    me = client.identity().user if "notme" in values else None
    jobs.forget_estimates()
    return [
        job
        for job in jobs.matching((Job(info, client) for info in _fetch(client, arguments, states)), arguments, states)
        if job.info.owner != me
        and (not templates or job.spec.template.lower() in templates)
        and (not licenses or licenses & grammar.license_counts(job.spec.licenses).keys())
        and (not (over or under) or (job.state == "RUNNING" and (over or 0) <= job.seconds < (under or math.inf)))
    ]


def _seconds(arguments: Arguments, name: str) -> int | None:
    try:
        return units.parse_limit(arguments.values.get(name, "0"))
    except ValueError:
        raise Failure(f"Invalid --{name} specification") from None


def _rows(arguments: Arguments, found: list[Job]) -> list[Job]:
    rows = [row for job in found for row in _elements(job)] if "array" in arguments.values else fold_arrays(found)
    return [row for job in rows for row in _by_partition(job)] if "priority" in arguments.values else rows


def _elements(job: Job) -> Iterator[Job]:
    for position, info in enumerate(ids.unfolded(job.info)):
        row = Job(info, job.client)
        if job.is_folded:  # The estimate has the id of the last element, and is that of the first.
            row.planned_as = None if position else job.info.id
        yield row


def _by_partition(job: Job) -> Iterator[Job]:
    for partitions in [(each,) for each in job.partitions] if job.pending else [job.partitions]:
        row = copy(job)
        row.partitions = partitions
        yield row


def _steps(client: Client, arguments: Arguments, found: list[Job]) -> list[Step]:
    by_id, named = {job.info.id: job for job in found}, set(ids.split(arguments.values["steps"]))
    steps = (Step(by_id[info.job_id], info) for info in client.running_steps() if info.job_id in by_id)
    return [
        step
        for step in steps
        if not named or named & {f"{job}.{step.info.id}" for job in (step.job.info.id, step.job.shown_id)}
    ]


def fold_arrays(rows: list[Job]) -> list[Job]:
    """The elements of an array that wait for the same reason, and ask for the same, become one row."""
    folded: dict[object, Job] = {}
    for job in rows:
        waits = job.pending and job.indices
        first = folded.setdefault((job.array_id, job.reason, repr(job.spec)) if waits else job.info.id, job)
        if first is not job:
            first.indices += job.indices
    return list(folded.values())


def _fetch(client: Client, arguments: Arguments, states: frozenset[str]) -> list[JobInfo]:
    names = ids.split(arguments.values.get("jobs", ""))
    if not names:
        return jobs.fetch(client, arguments, states)
    found = {job.id: job for job in ids.distinct(job for name in names for job in ids.find(client, name))}
    if not found and len(names) == 1:
        raise Failure("slurm_load_jobs error: Invalid job id specified", bare=True)
    me = client.identity().user if "me" in arguments.values else None
    return [job for _, job in sorted(found.items()) if me in (None, job.owner)]

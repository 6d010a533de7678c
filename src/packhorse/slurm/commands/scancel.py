"""`scancel`: cancels or signals jobs and steps, by id or by filter."""

import sys

from packhorse.client.calls import Client
from packhorse.model import api
from packhorse.model.errors import NotAllowed, NotFound, WrongState
from packhorse.model.spec.signals import NUMBERS, Reach, parse_signal
from packhorse.slurm import ids, jobs, tool
from packhorse.slurm.options import Arguments, Failure
from packhorse.slurm.tables.scancel import COMMAND

_FILTERS = ("account", "name", "nodelist", "partition", "qos", "reservation", "state", "user", "wckey")
_KILL = NUMBERS["KILL"]


def main(words: list[str]) -> int:
    arguments = COMMAND.read(words)
    tool.show_ignored("scancel", arguments)
    values, names = arguments.values, ids.split(",".join(arguments.operands))
    for option in _FILTERS:
        if option in values and not values[option].strip(", "):  # An unset shell variable must not mean every job.
            raise Failure(f"--{option} is empty")
    if not names and not arguments.last_of("me", *_FILTERS):
        raise Failure("No job identification provided")
    try:
        number = parse_signal(values["signal"]) if "signal" in values else None
    except ValueError:
        raise Failure(f"Unknown job signal: {values['signal']}", bare=True) from None
    reach = Reach.ALL if "full" in values else Reach.COMMAND if "batch" in values else Reach.STEPS
    client, status = tool.connect(arguments), 0
    for name, step in dict.fromkeys(name.partition(".")[::2] for name in names if "." in name):
        status |= _act_on_all(client, arguments, [name], number, reach, step)
    whole = [name for name in names if "." not in name]
    return status | (_act_on_all(client, arguments, whole, number, reach, "") if whole or not names else 0)


def _act_on_all(
    client: Client, arguments: Arguments, names: list[str], number: int | None, reach: Reach, step: str
) -> int:
    chosen, status = _chosen(client, arguments, names), 0
    signals = number not in (None, _KILL) or bool(step)
    if signals:  # Of an array or of a filter's jobs, only those that run are meant.
        chosen = [job for job in chosen if not job.pending] or (chosen if names else [])
        if names and not chosen and "quiet" not in arguments.values and not arguments.last_of(*_FILTERS):
            raise Failure(f"Kill job error on job id {names[0]}: Invalid job id specified")
    # Those that wait go first, and the latest of them first, or each cancel would let another of them start.
    for job in sorted(chosen, key=lambda job: (not job.pending, -job.info.id)):
        try:
            if "interactive" not in arguments.values or _confirmed(job, signals):
                _act(client, job, number, reach, step, _states(arguments))
        except (WrongState, NotFound, NotAllowed) as error:
            # A job may have ended meanwhile, and a filter alone means those of its jobs that the caller may cancel.
            matters = bool(names) or "user" in arguments.values
            if matters and (signals or isinstance(error, NotAllowed)):
                status = tool.report("scancel", Failure(f"Kill job error on job id {job.shown_id}: {error}"))
    return status


def _act(client: Client, job: jobs.Job, number: int | None, reach: Reach, step: str, states: frozenset[str]) -> None:
    job_id, ends = job.info.id, number in (None, _KILL)
    if step and step != "batch" and ends:
        client.cancel_step(job_id, step, force=number == _KILL)
    elif step == "batch":
        client.signal_job(job_id, api.JobSignal(signal=number or _KILL, reach=Reach.COMMAND))
    elif number is None or ends:
        how = api.JobStop(force=number == _KILL)
        ids.act(client, job.info, "POST", "/cancel", how, lambda now: not now.start_time or "RUNNING" in states)
    else:
        # The tasks of a job that did not come from Slurm's commands are what Slurm would call its steps.
        reach = Reach.ALL if reach is Reach.STEPS and job.spec.layout is None else reach
        client.signal_job(job_id, api.JobSignal(signal=number, reach=reach, step=step))


def _chosen(client: Client, arguments: Arguments, names: list[str]) -> list[jobs.Job]:
    values = dict(arguments.values)
    states = _states(arguments)
    job_name = values.pop("name", None)  # It is one exact name, where squeue's is a list in any letter case.
    filters = Arguments()
    filters.values = values
    if names:
        me = client.identity().user if "me" in values else None
        found = [job for name in names for job in ids.find(client, name) if me in (None, job.owner)]
    else:
        found = jobs.fetch(client, filters, states)
    qos, wckey = values.get("qos", "").lower(), values.get("wckey")
    suited = (
        jobs.Job(job, client)
        for job in found
        if job_name in (None, job.spec.name)
        and qos in ("", job.spec.template.lower())
        and wckey in (None, job.spec.custom_properties.get("wckey"))
    )
    return jobs.matching(suited, filters, states)


def _states(arguments: Arguments) -> frozenset[str]:
    return jobs.LIVE_STATES & jobs.parse_states(arguments.values.get("state", "all"))


def _confirmed(job: jobs.Job, signals: bool) -> bool:
    verb = "Signal" if signals else "Cancel"
    print(f"{verb} job_id={job.shown_id} name={job.spec.name} [y/n]? ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")

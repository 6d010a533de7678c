"""`scancel`: cancels jobs by id or by filter."""

from packhorse.model import api
from packhorse.model.errors import NotAllowed, NotFound, WrongState
from packhorse.slurm import ids, jobs, tool
from packhorse.slurm.options import Failure, unsupported
from packhorse.slurm.tables.scancel import COMMAND

_FILTERS = ("account", "name", "nodelist", "partition", "reservation", "state", "user")


def main(words: list[str]) -> int:
    arguments = COMMAND.read(words)
    tool.show_ignored("scancel", arguments)
    values, names = arguments.values, ids.split(",".join(arguments.operands))
    for option in _FILTERS:
        if option in values and not values[option].strip(", "):  # An unset shell variable must not mean every job.
            raise Failure(f"--{option} is empty")
    if not names and not arguments.last_of("me", *_FILTERS):
        raise Failure("No job identification provided")
    if values.get("signal", "9").upper() not in ("9", "KILL", "SIGKILL"):
        raise unsupported(f"--signal={values['signal']}")
    if steps := [name for name in names if "." in name]:
        raise unsupported(f"Canceling a step, such as {steps[0]},")
    states = jobs.LIVE_STATES & jobs.parse_states(values.get("state", "all"))
    job_name = values.pop("name", None)  # It is one exact name, where squeue's is a list in any letter case.
    client = tool.connect(arguments)
    if names:
        me = client.identity().user if "me" in values else None
        found = [job for name in names for job in ids.find(client, name) if me in (None, job.owner)]
    else:
        found = jobs.fetch(client, arguments, states)
    chosen = jobs.matching(
        (jobs.Job(job, client) for job in found if job_name in (None, job.spec.name)), arguments, states
    )
    status = 0
    # Those that wait go first, and the latest of them first, or each cancel would let another of them start.
    for job in sorted(chosen, key=lambda job: (not job.pending, -job.info.id)):
        try:
            client.stop_job(job.info.id, "cancel", api.JobStop(force="signal" in values))
        except (WrongState, NotFound):
            continue  # It has ended meanwhile.
        except NotAllowed as error:
            if names or "user" in values:  # A filter alone means those of its jobs that the caller may cancel.
                status = tool.report("scancel", Failure(f"Kill job error on job id {job.shown_id}: {error}"))
    return status

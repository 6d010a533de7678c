"""`sbatch`: submits a script, with the options of its command line, of SBATCH_* variables and of #SBATCH lines."""

import os
import time
from contextlib import suppress

from msgspec.structs import replace

from packhorse.client.calls import LONG_POLL_SECONDS, Client
from packhorse.model import api
from packhorse.model.arrays import IndexRange, check_size
from packhorse.model.errors import InvalidRequest, NotAllowed, NotFound
from packhorse.model.spec.specs import JobSpec
from packhorse.model.spec.states import Forwarding, JobState
from packhorse.model.spec.values import MAX_SCRIPT
from packhorse.slurm import files, forwarding, ids, inheritance, requests, tool, units
from packhorse.slurm.commands.sbatch_directives import directives
from packhorse.slurm.dependencies import UNFINISHED
from packhorse.slurm.options import Arguments, Failure, value_of
from packhorse.slurm.tables.sbatch import COMMAND


def main(words: list[str]) -> int:
    given = COMMAND.typed(words).over(COMMAND.from_variables())
    path, script = _script(given)
    arguments = COMMAND.checked(given.over(directives(script, foreign="ignore-pbs" not in given.values)))
    if arguments.values.get("requeue"):
        arguments.ignored.append(f"--requeue={arguments.values['requeue']}")
    inheritance.apply_umask(arguments)
    client = tool.connect(arguments)
    request = new_job(arguments, client, path, script)
    requests.check_licenses(client, request.spec)
    if "test-only" in arguments.values:
        return requests.try_out("sbatch", client, request)
    display = forwarding.display() if request.spec.x11 else None
    try:
        receipt = client.create_job(request)
    except (InvalidRequest, NotAllowed, NotFound) as error:
        raise Failure(f"Batch job submission failed: {error}") from None
    job_id = receipt.array_id or receipt.job_id
    if display:
        from packhorse.client.x11 import relay

        relay.leave_behind(client, display, job_id, array=request.array is not None)
    if "quiet" not in arguments.values:
        print(_announcement(arguments, client, job_id), flush=True)
    tool.show_notes("sbatch", receipt)  # Only now, since scripts take the first number on either stream for the id.
    tool.show_ignored("sbatch", arguments)
    return _wait(client, receipt) if "wait" in arguments.values else 0


def _announcement(arguments: Arguments, client: Client, job_id: int) -> str:
    cluster = tool.cluster_name(client) if "clusters" in arguments.values else None
    if "parsable" in arguments.values:
        return f"{job_id};{cluster}" if cluster else str(job_id)
    return f"Submitted batch job {job_id} on cluster {cluster}" if cluster else f"Submitted batch job {job_id}"


def new_job(arguments: Arguments, client: Client, path: str, script: str) -> api.NewJob:
    values = arguments.values
    array = value_of(arguments, "array", _parse_array)
    job = requests.job_spec(
        COMMAND, arguments, client, default_name=os.path.basename(path), default_x11=Forwarding.BATCH
    )
    job = replace(job, env=job.env | _passed_on(arguments, job))
    output = values.get("output") or ("slurm-%A_%a.out" if array else "slurm-%j.out")
    task = requests.task_spec(
        arguments,
        job,
        [path, *arguments.operands[1:]],
        script=script,
        stdin=values.get("input", ""),
        stdout=output,
        stderr=values.get("error") or output,
        append=value_of(arguments, "open-mode", units.parse_open_mode) or False,
        rerunnable=False if arguments.last_of("requeue", "no-requeue") == "no-requeue" else None,
    )
    return api.NewJob(
        hold="hold" in values,
        spec=job,
        tasks=[task],
        array=array,
        stated=requests.stated(arguments),
        run_as=requests.run_as(arguments),
    )


def _passed_on(arguments: Arguments, job: JobSpec) -> dict[str, str]:
    """The variables through which sbatch's options reach the script and its steps."""
    values, found = arguments.values, {}
    if (append := value_of(arguments, "open-mode", units.parse_open_mode)) is not None:
        found["SLURM_OPEN_MODE"] = "a" if append else "t"
    # As in Slurm, a caller who has set the variable keeps it, and so chooses for the steps alone.
    if values.get("export", "ALL").upper() != "ALL" and "SLURM_EXPORT_ENV" not in job.env:
        found["SLURM_EXPORT_ENV"] = values["export"]
    if values.get("dependency"):
        found["SLURM_JOB_DEPENDENCY"] = values["dependency"]
    return found


def _script(arguments: Arguments) -> tuple[str, str]:
    """The script's name and its text."""
    if "wrap" in arguments.values:
        if arguments.operands:
            raise Failure("Script arguments not permitted with --wrap option")
        return "wrap", f"#!/bin/sh\n{arguments.values['wrap']}\n"
    path = arguments.operands[0] if arguments.operands else None
    try:
        with open(0 if path is None else path, "rb") as file:
            data = file.read(MAX_SCRIPT + 1)
    except OSError as error:
        raise Failure(f"Unable to open file {path or 'on standard input'}: {error.strerror}") from None
    if len(data) > MAX_SCRIPT:
        raise Failure(f"A batch script can be at most {MAX_SCRIPT // 2**20} MiB.")
    script = files.decode(data, "The batch script")
    if not script.strip():
        raise Failure("Batch script is empty!")
    if "\0" in script:
        raise Failure("Batch script contains a NUL character. To run a program, use --wrap.")
    if not script.startswith("#!"):
        raise Failure("This does not look like a batch script. Its first line must start with #!, as in #!/bin/sh")
    return "sbatch" if path is None else os.path.abspath(path), script


def _parse_array(text: str) -> api.Array:
    indices, limited, limit = text.partition("%")
    unlimited = not limited or limit == "0"
    check_size(parts := ids.parse_indices(indices))
    ranges = [IndexRange(each[0], each[-1], each.step) for each in parts]
    return api.Array(indices=[*ranges], limit=None if unlimited else units.parse_count(limit))


def _wait(client: Client, receipt: api.Receipt) -> int:
    """The highest exit code among the jobs. One that ended badly without a code counts as 1."""
    ended = _failures(client, receipt.array_id) if receipt.array_id else [client.wait(receipt.job_id)]
    return max((job.exit_status >> 8 & 255 or int(job.state is not JobState.FINISHED) for job in ended), default=0)


def _failures(client: Client, array_id: int) -> list[api.JobInfo]:
    """The array's unsuccessful jobs, once all have ended. They are noted on the way, as some may be purged by then."""
    elements = api.JobFilter(array=array_id, folded=True)
    unsuccessful = replace(elements, state=[JobState.FAILED, JobState.CANCELED])
    noted: dict[int, api.JobInfo] = {}
    while live := next(client.jobs(replace(elements, state=UNFINISHED, limit=1)), None):
        began = time.monotonic()
        client.job(live.id, wait=LONG_POLL_SECONDS)
        lately = replace(unsuccessful, ended_within=time.monotonic() - began + LONG_POLL_SECONDS)
        noted |= {job.id: job for job in client.jobs(lately)}
    remaining = {job.id: job for job in client.jobs(unsuccessful)}
    for job_id in noted.keys() - remaining.keys():
        with suppress(NotFound):  # If it is still there, it was requeued and has finished.
            noted[job_id] = client.job(job_id)
    return [*(noted | remaining).values()]

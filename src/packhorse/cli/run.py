"""`packhorse run`, `retry` and `wait`: the commands that stay with a job until it ends."""

import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from shutil import which
from typing import BinaryIO, NoReturn

import click

from packhorse.cli import follow, inputs, reasons
from packhorse.cli.options import (
    WholeNumber,
    connect,
    job_argument,
    json_option,
    megabytes,
    print_json,
    scheduler_option,
    seconds,
)
from packhorse.client.calls import Client
from packhorse.client.interrupts import CtrlC
from packhorse.model import api, grammar, limits
from packhorse.model.api import JobInfo, Receipt
from packhorse.model.errors import InvalidRequest
from packhorse.model.placeholders import has_placeholder
from packhorse.model.properties import parse_value
from packhorse.model.specs import JobSpec, TaskSpec
from packhorse.model.states import Forwarding, JobState
from packhorse.model.values import INT32_MAX, Resources
from packhorse.model.x11 import DISPLAY_VARIABLES

_TIMED_OUT = 124
_OF_THIS_LOGON = (  # noqa: SIM905
    "APPDATA CLIENTNAME COMPUTERNAME HOMEDRIVE HOMEPATH LOCALAPPDATA LOGONSERVER NUMBER_OF_PROCESSORS SESSIONNAME "
    "TEMP TMP USERDOMAIN USERNAME USERPROFILE"
).split()
"""A Windows node has its own values for these."""
_COUNT = WholeNumber(1, INT32_MAX)
_detach_option = click.option("--detach", is_flag=True, help="Print the job's id and return at once.")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--sweep", metavar="A-B[:STEP]", help="Run once for each index. {} is the index, {:04} pads it.")
@click.option("--each", metavar="GLOB", help="Run once for each file that matches. Quote it. {} is the file.")
@click.option("--each-line", metavar="FILE", type=click.File("rb"), help="Run once for each line; - is standard input.")
@click.option("--cores", metavar="N", type=_COUNT, default=1, help="Cores for each run, on one node.")
@click.option("--gpus", metavar="N", type=WholeNumber(0, INT32_MAX), default=0, help="GPUs for each run.")
@click.option("--max-parallel", metavar="N", type=_COUNT, help="The most runs at a time.")
@click.option("--retries", metavar="N", type=WholeNumber(0, INT32_MAX), default=0, help="Reruns after a bad exit.")
@click.option("--timeout", metavar="TIME", type=seconds, help="Limit for each run: seconds, or 10m, 2h, 7d.")
@click.option(
    "--output-dir", metavar="DIR", type=click.Path(file_okay=False), help="Write INDEX.out and INDEX.err there."
)
@click.option(
    "--memory", metavar="MB", type=megabytes, help="Memory for each run, as 500 or 2G. One that uses more is killed."
)
@click.option("--group", "groups", multiple=True, help="Use only nodes in this node group. May be repeated.")
@click.option("--name", help="The job's name. By default, the program's.")
@click.option("--priority", default="Normal", help="0 to 4000, or Lowest, BelowNormal, Normal, AboveNormal, Highest.")
@click.option("--template", default="Default", help="The job template that sets its limits and its pool.")
@click.option("--x11", is_flag=True, help="Show the runs' windows on your display.")
@_detach_option
@scheduler_option
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    sweep: str | None,
    each: str | None,
    each_line: BinaryIO | None,
    cores: int,
    gpus: int,
    max_parallel: int | None,
    retries: int,
    timeout: float | None,
    output_dir: str | None,
    memory: int | None,
    groups: tuple[str, ...],
    name: str | None,
    priority: str,
    template: str,
    x11: bool,
    detach: bool,
    command: tuple[str, ...],
) -> None:
    """Run a command, once or for each index, file or line.

    COMMAND runs in this folder with this environment, and its output is shown. No shell reads it. Ctrl-C cancels the
    job; closing the terminal does not. The exit status is 0 if the job ends Finished, and 1 otherwise.

    \b
    packhorse run --sweep 1-100 -- ./simulate --seed {}
    packhorse run --each 'data/*.csv' -- sh -c 'sort {} | uniq > {}.sorted'
    """
    if sum(source is not None for source in (sweep, each, each_line)) > 1:
        raise click.UsageError("Use only one of --sweep, --each and --each-line.")
    if each and os.path.lexists(each) and os.path.lexists(command[0]) and ("--" in command or not which(command[0])):
        raise click.UsageError("The shell has already expanded the pattern of --each. Put it in quotes.")
    if len(command) == 1 and _is_shell_line(command[0]):
        raise click.UsageError(f"No shell reads COMMAND. For a shell line, use: -- sh -c {shlex.quote(command[0])}")
    if timeout == 0:
        raise click.UsageError("--timeout must be above 0.")
    values = inputs.lines_of(each_line) if each_line else [] if each is None else inputs.matching_files(each)
    indices = None if sweep is None else parse_value("--sweep", grammar.SWEEP, sweep)
    stem = output_dir and _output_stem(output_dir, last_index=indices.end if indices else len(values) or None)
    task = TaskSpec(
        [*command, "{}"] if values and not any(map(has_placeholder, command)) else list(command),
        sweep=indices,
        inputs=values,
        resources=Resources(cores, cores),
        gpus=gpus,
        single_node=True,
        workdir=_current_folder(),
        stdout=f"{stem}.out" if stem else "",
        stderr=f"{stem}.err" if stem else "",
        split_streams=True,
        runtime=timeout,
    )
    withheld = ("", "PACKHORSE_TOKEN", *(_OF_THIS_LOGON if sys.platform == "win32" else ()))
    variables = {name: value for name, value in os.environ.items() if name not in withheld}
    job = JobSpec(
        name=os.path.basename(command[0])[:80] if name is None else name,
        priority=parse_value("--priority", grammar.PRIORITY, priority),
        resources=Resources(max=min(max_parallel * cores, INT32_MAX)) if max_parallel else None,
        template=template,
        retries=retries,
        process_memory=-(-(memory or 0) // cores),
        node_groups=groups,
        umask=limits.umask(),
        env={**variables, **dict.fromkeys(DISPLAY_VARIABLES if x11 else ())},
        x11=Forwarding.ALL if x11 else None,
    )
    client = connect()
    _see_through(client, lambda: client.create_job(api.NewJob(spec=job, tasks=[task])), detach=detach, x11=x11)


@click.command()
@job_argument
@_detach_option
@scheduler_option
def retry(job_id: int, detach: bool) -> None:
    """Run again only what failed or was canceled. It waits as `run` does."""
    client = connect()
    output = follow.Output(client, job_id, live_limit=1)
    if not detach:
        output.skip_past()
    job = client.job(job_id)
    # An administrator who retries another user's job must not hand it their own display.
    x11 = job.spec.x11 is not None and job.owner == client.identity().user
    _see_through(client, lambda: client.retry(job_id), detach=detach, x11=x11, output=output)


@click.command()
@job_argument
@click.option("--timeout", metavar="SECONDS", type=seconds, help="Give up after this long. The job runs on.")
@json_option
@scheduler_option
def wait(job_id: int, timeout: float | None, as_json: bool) -> None:
    """Wait for a job to end.

    The exit status is 0 if it ended Finished, 1 if Failed or Canceled, and 124 if the time ran out.
    """
    client = connect()
    job = follow.watch(client, job_id, timeout=timeout)
    if as_json:
        print_json(job)
    _exit_as(client, job)


def _see_through(
    client: Client, start: Callable[[], Receipt], *, detach: bool, x11: bool, output: follow.Output | None = None
) -> None:
    start = _with_relay(client, start) if x11 else start
    if detach:
        print(start().job_id)
        return
    ctrl_c = CtrlC()
    job_id = start().job_id
    try:
        job = follow.watch(
            client,
            job_id,
            output or follow.Output(client, job_id, live_limit=1),
            each_round=lambda: ctrl_c.cancel_if_pressed(client, job_id),
        )
    except BrokenPipeError:
        print(f"Nothing reads the output any more. Job {job_id} runs on unless you cancel it.", file=sys.stderr)
        raise
    _exit_as(client, job)


def _with_relay(client: Client, start: Callable[[], Receipt]) -> Callable[[], Receipt]:
    """The relay is a process of its own even while we wait, as closing the terminal does not end the job."""
    if sys.platform == "win32":
        raise InvalidRequest("X11 forwarding needs a Linux client.")
    from packhorse.client import relay
    from packhorse.client.display import Display

    display = Display.from_environment()

    def start_both() -> Receipt:
        receipt = start()
        relay.leave_behind(client, display, receipt.job_id)
        return receipt

    return start_both


def _exit_as(client: Client, job: JobInfo) -> NoReturn:
    finished = job.state is JobState.FINISHED
    if not finished or sys.stderr.isatty():
        print(*reasons.explain(client, job), sep="\n", file=sys.stderr)
    sys.exit(0 if finished else 1 if job.state.ended else _TIMED_OUT)


def _is_shell_line(word: str) -> bool:
    """A program and more in one word. A name with a space that only the nodes know is not taken for that."""
    program, space, _ = word.partition(" ")
    return sys.platform != "win32" and bool(space and which(program)) and not (which(word) or os.path.exists(word))


def _current_folder() -> str:
    """The folder as the shell names it, links included."""
    try:
        real, logical = os.getcwd(), os.environ.get("PWD", "")
    except FileNotFoundError:
        raise InvalidRequest("The current folder has been removed.") from None
    return logical if os.path.isabs(logical) and os.path.realpath(logical) == real else real


def _output_stem(folder: str, last_index: int | None) -> str:
    Path(folder).mkdir(parents=True, exist_ok=True)
    if last_index is None:
        return os.path.join(folder, "1")
    if has_placeholder(folder):
        raise InvalidRequest("--output-dir names one folder, so it cannot hold a placeholder.")
    return os.path.join(folder, f"{{:0{len(str(last_index))}}}")

"""The commands that hold, suspend and signal jobs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click

from packhorse.cli.options import JobId, complete_job, connect, scheduler_option
from packhorse.model import api
from packhorse.model.errors import NotAllowed, NotFound, PackhorseError, WrongState
from packhorse.model.spec.properties import parse_value
from packhorse.model.spec.signals import SIGNAL, Reach

_job_ids = click.argument(
    "job_ids", metavar="JOB...", nargs=-1, required=True, type=JobId(), shell_complete=complete_job
)


@click.command()
@_job_ids
@click.option("--force", is_flag=True, help="Skip the grace period and Node Release.")
@click.option("--message", default="", help="Why, for the job's error message.")
@scheduler_option
def cancel(job_ids: tuple[int, ...], force: bool, message: str) -> None:
    """Cancel jobs. `packhorse wait` returns when their processes have gone."""
    _for_each(job_ids, partial(connect().stop_job, action="cancel", how=api.JobStop(force=force, message=message)))


@click.command()
@_job_ids
@scheduler_option
def hold(job_ids: tuple[int, ...]) -> None:
    """Start nothing more of these jobs. What runs goes on."""
    _for_each(job_ids, partial(connect().hold_job, how=api.JobHold()))


@click.command()
@_job_ids
@scheduler_option
def release(job_ids: tuple[int, ...]) -> None:
    """Let held jobs go on."""
    _for_each(job_ids, partial(connect().act_on_job, action="unhold"))


@click.command()
@_job_ids
@scheduler_option
def suspend(job_ids: tuple[int, ...]) -> None:
    """Freeze running jobs, and stop their clocks. They keep their cores. On a shared cluster it takes an operator."""
    _for_each(job_ids, partial(connect().act_on_job, action="suspend"))


@click.command()
@_job_ids
@scheduler_option
def resume(job_ids: tuple[int, ...]) -> None:
    """Let suspended jobs go on."""
    _for_each(job_ids, partial(connect().act_on_job, action="resume"))


@click.command()
@click.argument("job_id", metavar="JOB", type=JobId(), shell_complete=complete_job)
@click.argument("name", metavar="SIGNAL")
@click.option("--command-only", is_flag=True, help="Only to each run's first process, and not to its children.")
@scheduler_option
def signal(job_id: int, name: str, command_only: bool) -> None:
    """Send a signal, such as USR1, to every process of a job."""
    how = api.JobSignal(signal=parse_value("SIGNAL", SIGNAL, name), reach=Reach.COMMAND if command_only else Reach.ALL)
    connect().signal_job(job_id, how)


def _for_each(job_ids: tuple[int, ...], act: Callable[[int], Any]) -> None:
    """One refusal does not spare the other jobs."""
    refusals = []
    for job_id in job_ids:
        try:
            act(job_id)
        except (NotAllowed, NotFound, WrongState) as refusal:
            refusals.append(str(refusal))
    if refusals:
        raise PackhorseError(" ".join(refusals))

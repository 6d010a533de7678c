"""`packhorse ssh-guard`, which `pam_exec` runs as root: once to admit a login, and once as its session opens."""

import grp
import os
import pwd
import time
from contextlib import suppress
from pathlib import Path

import click

from packhorse.client import endpoints
from packhorse.client.calls import Client
from packhorse.client.home import system_folder
from packhorse.client.remote import endpoint_for
from packhorse.daemons import services
from packhorse.model import api, text
from packhorse.model.errors import NotAllowed, PackhorseError
from packhorse.node.posix import logins

_STEP_SECONDS = 60
"""The step that holds a login may have to wait for the job's Prolog."""


@click.command("ssh-guard")
@click.option(
    "--exempt",
    metavar="GROUP",
    multiple=True,
    default=["packhorse-admin"],
    show_default=True,
    help="A group whose members may always log in, as root may. May be repeated.",
)
def ssh_guard(exempt: tuple[str, ...]) -> None:
    """For pam_exec: admit a login only to a job of its user."""
    user, stage = os.environ.get("PAM_USER"), os.environ.get("PAM_TYPE")
    if not user:
        raise click.UsageError("This is for pam_exec, which sets PAM_USER. See the manual, under Running a cluster.")
    if stage not in ("account", "open_session") or _is_exempt(user, exempt):
        return
    runs = _runs_for(text.escape(user), Path(system_folder(), "node"))
    if not (runs if stage == "account" else any(run.take_in(os.getppid()) for run in runs)):
        raise NotAllowed(f"{user} has no running job on this node.")


def _is_exempt(user: str, groups: tuple[str, ...]) -> bool:
    with suppress(KeyError):
        account = pwd.getpwnam(user)
        if account.pw_uid == 0:
            return True
        own = os.getgrouplist(user, account.pw_gid)
        for group in groups:
            with suppress(KeyError):
                if grp.getgrnam(group).gr_gid in own:
                    return True
    return False


def _runs_for(user: str, folder: Path) -> list[logins.Run]:
    """On a task's further nodes, only the head knows of the job. It starts a step there that lasts as the task does."""
    runs, deadline = logins.runs_of(user, folder), time.monotonic() + _STEP_SECONDS
    if not any(run.lasts for run in runs) and _ask_for_step(user, folder):
        while not any(run.lasts for run in runs) and time.monotonic() < deadline:
            time.sleep(0.05)
            runs = logins.runs_of(user, folder)
    return runs


def _ask_for_step(user: str, folder: Path) -> bool:
    with suppress(PackhorseError):
        setup = services.node_setup(folder)
        client = Client(endpoint_for(endpoints.addresses(setup.head), setup.credential), retry_seconds=0)
        return bool(client.change("POST", "/logins", api.Login(user=user)).step_id)
    return False

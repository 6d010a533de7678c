"""What the commands share: reaching the head, and reporting in Slurm's manner."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module

from packhorse.client import discovery
from packhorse.client.calls import Client
from packhorse.model.api import Receipt
from packhorse.model.errors import NotAllowed, PackhorseError
from packhorse.slurm.options import Arguments, Failure


def run(name: str, words: list[str]) -> int:
    try:
        status: int = import_module(f"packhorse.slurm.commands.{name}").main(words)
    except BrokenPipeError:
        raise
    except (PackhorseError, OSError) as error:
        status, chosen = report(name, error), os.environ.get("SLURM_EXIT_ERROR", "")
        if status == 1 and name in ("sbatch", "srun", "salloc") and chosen.isdecimal() and len(chosen) <= 3:
            return int(chosen) % 256 or status
    return status


def report(name: str, error: Exception) -> int:
    """Print an error, and return the exit status that it calls for."""
    failure = error if isinstance(error, Failure) else Failure(str(error))
    print(failure if failure.bare else f"{name}: error: {failure}", file=sys.stderr, flush=True)
    return failure.exit_status


def connect(arguments: Arguments, **patience: float) -> Client:
    """Nothing is opened, and no personal cluster started, before the first call, unless `--clusters` needs one."""
    client = Client(discovery.find(arguments.values.get("scheduler")), **patience)
    named = arguments.values.get("clusters", "all").lower().split(",")
    if "all" not in named and (own := cluster_name(client)).lower() not in named:
        raise Failure(f"No cluster '{','.join(named)}' is known. This is {own}, and --scheduler names another head.")
    return client


@cache
def cluster_name(client: Client) -> str:
    try:
        return client.variables().get("CCP_CLUSTER_NAME", "")
    except NotAllowed:  # A job or a hook may not read the cluster's variables, but has this one.
        return os.environ.get("SLURM_CLUSTER_NAME", "")


def print_listing(arguments: Arguments, client: Client, lines: Callable[[], Iterable[str]]) -> int:
    """Once, or with `--iterate` until the command is interrupted."""
    values = arguments.values
    if not re.fullmatch("0*[1-9][0-9]{0,6}", values.get("iterate", "1")):
        raise Failure(f"Invalid --iterate={values['iterate']}: expected a number of seconds")
    while True:
        heading = [time.ctime()] if arguments.last_of("iterate", "long") and "noheader" not in values else []
        if "clusters" in values and "noheader" not in values:
            heading.append(f"CLUSTER: {cluster_name(client)}")
        for line in (*heading, *lines()):
            print(line)
        if "iterate" not in values:
            return 0
        print(flush=True)
        time.sleep(int(values["iterate"]))


def show_ignored(name: str, arguments: Arguments) -> None:
    """Print the note on what has no effect, and with `--verbose` the options that have."""
    if "verbose" in arguments.values:
        given = (f"--{option}={value}" if value else f"--{option}" for option, value in arguments.values.items())
        print(f"{name}: options: {' '.join(given)}", file=sys.stderr, flush=True)
    if arguments.ignored and "quiet" not in arguments.values:
        print(f"{name}: Packhorse ignores {', '.join(dict.fromkeys(arguments.ignored))}", file=sys.stderr, flush=True)


def show_notes(name: str, receipt: Receipt) -> Receipt:
    for note in receipt.notes:
        print(f"{name}: {note}", file=sys.stderr, flush=True)
    return receipt

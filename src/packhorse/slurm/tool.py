"""What the commands share: reaching the head, and reporting in Slurm's manner."""

import os
import sys
from importlib import import_module

from packhorse.client import discovery
from packhorse.client.calls import Client
from packhorse.model.api import Receipt
from packhorse.model.errors import PackhorseError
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
    """Nothing is opened, and no personal cluster started, before the first call."""
    return Client(discovery.find(arguments.values.get("scheduler")), **patience)


def show_ignored(name: str, arguments: Arguments) -> None:
    if arguments.ignored and "quiet" not in arguments.values:
        print(f"{name}: Packhorse ignores {', '.join(dict.fromkeys(arguments.ignored))}", file=sys.stderr, flush=True)


def show_notes(name: str, receipt: Receipt) -> Receipt:
    for note in receipt.notes:
        print(f"{name}: {note}", file=sys.stderr, flush=True)
    return receipt

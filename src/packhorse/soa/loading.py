"""Loads a service as a host does.

`python -m packhorse.soa.loading [NAME...]` tries those services, or all along the path, each in a process of its own.
It prints a line for each, and exits with 1 if any does not load.
"""

import os
import pkgutil
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from packhorse.model.errors import InvalidRequest, PackhorseError
from packhorse.soa import registration

_TRIAL = "import os, sys; from packhorse.soa.loading import load; load(sys.argv[1]); os._exit(0)"


def load(name: str) -> Callable[..., Any]:
    """What answers the service's requests. A class is made into an instance."""
    found = registration.find(name, os.environ.get(registration.PATH_VARIABLE, ""))
    sys.path[:0] = found.path
    named = pkgutil.resolve_name(found.service)
    service: Callable[..., Any] = named() if isinstance(named, type) else named
    if not callable(service):
        raise InvalidRequest(f"{found.service} cannot be called. Name a function, or a class with __call__.")
    return service


def problem_with(name: str, seconds: float | None = None) -> str:
    """Why the service does not load on this machine, or nothing. By default it has as long as a host would."""
    try:
        found = registration.find(name, os.environ.get(registration.PATH_VARIABLE, ""))
        trial = subprocess.run(
            [found.python or sys.executable, "-P", "-c", _TRIAL, name],
            env=os.environ | found.environment_variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            timeout=seconds or found.endpoint_not_found_retry_period,
        )
    except subprocess.TimeoutExpired as error:
        return f"It did not load within {error.timeout:g} s."
    except (PackhorseError, OSError, ValueError) as error:
        return str(error)
    last_words = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return (last_words or f"It exited with {trial.returncode}.") if trial.returncode else ""


def main(names: list[str]) -> int:
    entries = registration.listing(os.environ.get(registration.PATH_VARIABLE, ""))
    names = names or [entry.name for entry in entries if entry.name]
    problems = {name: problem_with(name) for name in dict.fromkeys(names)}
    for name, problem in problems.items():
        print(f"{name}: {problem or 'It loads.'}")
    return int(any(problems.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

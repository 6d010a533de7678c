"""What a job or a step takes over from the command that starts it: variables, limits, umask and group."""

import os
import re
from collections.abc import Mapping

from msgspec.structs import replace

from packhorse.client import caller
from packhorse.model.spec.specs import JobSpec
from packhorse.model.spec.values import MAX_REQUEST_BYTES
from packhorse.slurm.options import Arguments, Failure
from packhorse.system import limits


def inherited(arguments: Arguments, spec: JobSpec, variables: Mapping[str, str]) -> JobSpec:
    values = arguments.values
    # Unless the job has all that it should have, the node adds the account's own variables.
    whole = bool({"ALL", "NIL"}.intersection(values.get("export", "ALL").upper().split(",")))
    spec = caller.inherited(spec, variables, whole=whole and not arguments.last_of("get-user-env", "uid"))
    if spec.inheritance is None:
        return spec
    group = values.get("gid", "" if "uid" in values else spec.inheritance.group)
    return replace(spec, inheritance=replace(spec.inheritance, limits=soft_limits(arguments), group=group))


def environment(arguments: Arguments) -> dict[str, str]:
    """The variables that `--export` and `--export-file` pass on."""
    values = arguments.values
    if (path := values.get("export-file")) is None:
        return exported(values.get("export", "ALL"), caller.environment())
    is_descriptor = bool(re.fullmatch("[0-9]{1,9}", path))
    try:
        with open(int(path) if is_descriptor else path, "rb", closefd=not is_descriptor) as file:
            data = file.read(MAX_REQUEST_BYTES + 1)
    except OSError as error:
        raise Failure(f"Unable to read --export-file={path}: {error.strerror}") from None
    except ValueError:
        raise Failure("Invalid --export-file specification", 255) from None
    if len(data) > MAX_REQUEST_BYTES:
        raise Failure(f"--export-file={path} is larger than a request can be.")
    entries = os.fsdecode(data).split("\0")
    listed = {name: value for name, equals, value in (entry.partition("=") for entry in entries) if equals}
    return exported(values.get("export", "NONE"), caller.environment()) | listed


def exported(choice: str, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that a value of `--export` passes on. As in Slurm, the SLURM_* ones always go."""
    items = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", choice)
    everything = any(item.upper() == "ALL" for item in items)
    chosen = {name: value for name, value in environment.items() if everything or name.startswith("SLURM_")}
    for item in items:
        name, equals, value = item.partition("=")
        if equals:
            chosen[name] = re.sub(r"""(?s)\A(["'])(.*)\1\Z""", r"\2", value)
        elif name in environment:
            chosen[name] = environment[name]
    return {name: value for name, value in chosen.items() if name and name != "PACKHORSE_TOKEN"}


def soft_limits(arguments: Arguments) -> dict[str, int]:
    """Those that `--propagate` passes on."""
    names = {f"RLIMIT_{name}" for name in (arguments.values.get("propagate") or "ALL").upper().split(",")}
    if unknown := names.difference(limits.PASSED_ON, ("RLIMIT_ALL", "RLIMIT_NONE")):
        raise Failure(f"Invalid --propagate specification: there is no limit {min(unknown)}", 255)
    return {name: limit for name, limit in limits.soft_limits().items() if {name, "RLIMIT_ALL"} & names}


def apply_umask(arguments: Arguments) -> None:
    """Make SLURM_UMASK, or that of a #PBS line, this command's own umask, which its job or step then inherits."""
    if text := os.environ.get("SLURM_UMASK") or arguments.values.get("umask"):
        if text.strip("01234567") or int(text, 8) > 0o777:
            raise Failure(f'Invalid umask "{text}": expected an octal number such as 0022')
        os.umask(int(text, 8))

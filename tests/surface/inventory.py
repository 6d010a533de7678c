"""Lists what the product offers to programs. Run as a module, it adds what is new to `promised.txt`."""

import enum
import inspect
import tomllib
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import click
import msgspec

import packhorse
from packhorse.cli import commands, tools
from packhorse.daemons import head_parts  # noqa: F401  Importing registers the routes.
from packhorse.head import server  # noqa: F401
from packhorse.head.api import openapi
from packhorse.hpcpack import tool
from packhorse.hpcpack.powershell.bridge import CMDLETS
from packhorse.hpcpack.rest import server as rest_server  # noqa: F401
from packhorse.hpcpack.rest.exchange import ENDPOINTS
from packhorse.model.commands import HPC_PACK_TOOLS, SLURM_TOOLS
from packhorse.model.spec.properties import properties
from packhorse.model.spec.settings import INERT_PARAMETERS, Settings
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.scheduler.handlers import node_admin
from packhorse.slurm.commands import scontrol
from packhorse.slurm.rows import Treatment
from packhorse.system import plugins
from packhorse.web import metrics
from tests.support.world import World

PROMISED = Path(__file__).with_name("promised.txt")
_HEADING = """\
# What programs may rely on, as `thing: its parts`. `make surface` adds what is new. Nothing is ever taken out.
# `name@1` may be given by position, and `name!` must be given.
"""


def python_names():
    for name in packhorse.__all__:
        value, title = getattr(packhorse, name), f"python {name}"
        if not inspect.isclass(value) or issubclass(value, msgspec.Struct):
            yield f"{title}()", arguments(value)
        elif issubclass(value, enum.Enum):
            yield title, [f"{each.name}={each.value}" for each in value]
        else:
            yield f"{title} is a", [base.__name__ for base in value.__mro__[1:-1] if is_public(base)]
            if not issubclass(value, Exception):
                yield from methods(title, value)


def is_public(kind):
    return kind.__name__ in packhorse.__all__ or not kind.__module__.startswith("packhorse")


def methods(title, kind):
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if name == "__enter__":
            yield f"{title} is a", ["context-manager"]
        elif not name.startswith("_") or (name == "__init__" and kind is not packhorse.Job):  # Only we make a Job.
            yield f"{title}.{name}()", arguments(method)


def arguments(function):
    parameters = (each for each in inspect.signature(function).parameters.values() if each.name != "self")
    for at, each in enumerate(parameters, 1):
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        yield stars + each.name
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{each.name}@{at}"
        if not stars and each.default is each.empty and function not in (packhorse.JobInfo, packhorse.Result):
            yield f"{each.name}!"


def own_commands(command, title):
    options = (each for each in command.params if isinstance(each, click.Option) and not each.hidden)
    yield f"command {title}", [word for each in options for word in (*each.opts, *each.secondary_opts)]
    for name, below in getattr(command, "commands", {}).items():
        if not below.hidden:
            yield from own_commands(below, f"{title} {name}")


def borrowed_commands():
    for name in HPC_PACK_TOOLS:
        for word, subcommand in tools.subcommands_of(name).items():
            yield f"command {name} {word}".strip(), [f"/{flag}" for flag in (*subcommand.flags, *tool.COMMON_FLAGS)]
    for name in SLURM_TOOLS:
        options = import_module(f"packhorse.slurm.commands.{name}").COMMAND.options
        supported = {word: option for word, option in options.items() if option.row.treatment is not Treatment.REFUSED}
        yield f"command {name}", [f"--{word}" for word in supported]
        yield f"command {name}", [f"-{option.short}" for option in supported.values() if option.short]
    yield "command scontrol", scontrol._SUBCOMMANDS
    for name, cmdlet in CMDLETS.items():
        yield f"cmdlet {name}", [f"-{word}" for word in (*cmdlet.parameters, cmdlet.takes) if word]


def routes():
    document = openapi.document()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield f"route {method.upper()} {path}", [each["name"] for each in operation["parameters"]]
    for name, schema in document["components"]["schemas"].items():
        parts = schema.get("properties") or schema.get("enum", ())
        yield f"schema {name}", [str(each).replace(" ", "_") for each in parts]
    for each in ENDPOINTS:
        yield f"route {each.method} /{'WindowsHPC' if each.old else 'hpc'}{each.path}", []
    summary = World().query(node_admin.summarize)
    yield "route GET /metrics", [family.name for family in metrics._Cluster(summary, "").collect()]


def names():
    yield "job properties", [each.name for each in properties(JobSpec).values()]
    yield "task properties", [each.name for each in properties(TaskSpec).values()]
    yield "cluster parameters", [*(each.name for each in properties(Settings).values()), *INERT_PARAMETERS]
    yield f"entry points of {plugins.GROUP}", plugins.FUNCTIONS
    yield "programs", tomllib.loads((PROMISED.parents[2] / "pyproject.toml").read_text())["project"]["scripts"]


def offered():
    found = defaultdict(set)
    for kind in (python_names(), own_commands(commands.packhorse, "packhorse"), borrowed_commands(), routes(), names()):
        for thing, parts in kind:
            found[thing].update(parts)
    return dict(found)


def promised():
    lines = (line.partition(":") for line in PROMISED.read_text().splitlines() if not line.startswith("#"))
    return {thing: set(parts.split()) for thing, _, parts in lines}


def broken(old, new):
    """What a program that was written against `old` would miss in `new`."""
    for thing, parts in old.items():
        if thing not in new:
            yield thing
        else:
            yield from (f"{thing}: {part}" for part in sorted(parts - new[thing]) if not part.endswith("!"))
            yield from (f"{thing}: {part}" for part in sorted(new[thing] - parts) if part.endswith("!"))


def unlisted(old, new):
    return [thing for thing, parts in new.items() if thing not in old or parts - old[thing]]


def promise_what_is_new():
    everything = promised()
    for thing, parts in offered().items():
        everything[thing] = everything.get(thing, parts) | {part for part in parts if not part.endswith("!")}
    lines = (" ".join([f"{thing}:", *sorted(parts)]) + "\n" for thing, parts in sorted(everything.items()))
    PROMISED.write_text(_HEADING + "".join(lines))


if __name__ == "__main__":
    promise_what_is_new()

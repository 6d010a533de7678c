"""What `packhorse run` is to vary, and what `--dry-run` prints of that."""

import re
import shlex
import sys
from collections.abc import Sequence
from typing import BinaryIO

import click
from msgspec.structs import replace

from packhorse.cli.jobs import inputs
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec import grammar, grid, placeholders
from packhorse.model.spec.properties import parse_value
from packhorse.model.spec.specs import TaskSpec
from packhorse.model.spec.syntaxes import syntax_of
from packhorse.model.spec.values import MAX_REQUEST_BYTES, Axis


def varied(
    task: TaskSpec,
    sweeps: Sequence[str],
    tables: Sequence[BinaryIO],
    patterns: Sequence[str],
    lists: Sequence[BinaryIO],
) -> TaskSpec | None:
    """The task with its range, inputs or grid, in normal form. None if there is nothing to run."""
    if not (sweeps or tables or patterns or lists):
        return task
    from packhorse.model.spec.checks import checked_task  # A single run need not load it.

    named, plain = [each for each in sweeps if "=" in each], [each for each in sweeps if "=" not in each]
    advice = "To combine them, name each --sweep, as in --sweep seed=1-5."
    if sum(map(bool, (plain, patterns, lists))) > 1:
        raise click.UsageError(f"Use only one of --sweep A-B, --each and --each-line. {advice}")
    if plain and (plain[1:] or named or tables):
        raise click.UsageError(f"--sweep A-B can be given only once, and alone. {advice}")
    values = inputs.matching_files(patterns) + [line for file in lists for line in inputs.lines_of(file)]
    if lists and not values:
        return None
    words = list(task.command)
    if values and not any(
        placeholders.has_placeholder(word, [grid.INPUT] if named or tables else ()) for word in words
    ):
        task = replace(task, command=[*words, "{}"])
    if named or tables:
        axes = [Axis((grid.INPUT,), values)] if values else []
        task = replace(task, grid=(*axes, *_axes(task, named, tables)))
    else:
        task = replace(task, inputs=values, sweep=parse_value("--sweep", grammar.SWEEP, plain[0]) if plain else None)
    task = checked_task(task)
    if task.grid:
        _tell_of_unfilled(task)
    if task.skip_existing:
        from packhorse.model.spec.axes import check_products

        check_products(task)
    return task


def _tell_of_unfilled(task: TaskSpec) -> None:
    """Braces that are a whole argument may be jq's, but more likely their column or their --sweep is missing."""
    names = grid.names(task)
    for word in task.command:
        found = re.fullmatch(rf"(?:[\w.-]+=)?(\{{({grid.NAME})(?::[^{{}}\s]+)?\}})", word)
        if not found or found[2] in placeholders.AWK_WORDS or placeholders.has_placeholder(found[1], names):
            continue
        cause = "only a width, as in :04, can follow a name" if found[2] in names else "it names no parameter"
        print(f"packhorse: {found[1]} is passed on as it is, since {cause}.", file=sys.stderr)


def _axes(task: TaskSpec, named: Sequence[str], tables: Sequence[BinaryIO]) -> list[Axis]:
    from packhorse.model.spec.axes import parse_axis
    from packhorse.model.spec.tables import read_table

    swept = [parse_axis(each) for each in named]
    words = " ".join([*task.command, task.skip_existing])
    wanted = placeholders.names_in(words).difference(placeholders.AWK_WORDS, (axis.names[0] for axis in swept))
    return [*(read_table(file.read(MAX_REQUEST_BYTES + 1), file.name, wanted) for file in tables), *swept]


def print_commands(task: TaskSpec) -> None:
    """As lines for a shell, with the variables that a script among the words refers to."""
    from packhorse.system.products import Product

    syntax = syntax_of(task)
    for number in range(1, (task.sweep.count if task.sweep else 1) + 1):
        point = grid.point_of(task, number)
        if path := syntax.fill(task.skip_existing, number, point):
            try:
                if Product(task.workdir, task.skip_existing, path).is_finished():
                    continue
            except OSError as error:
                raise InvalidRequest(f"Cannot tell whether {path} is finished: {error.strerror}.") from None
        line = shlex.join(syntax.command(number, point, {}))
        variables = placeholders.point_variables(task, point).items()
        print(*(f"{name}={shlex.quote(value)}" for name, value in variables if re.search(rf"{name}\b", line)), line)

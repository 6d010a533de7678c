"""`packhorse results`. Each format is written as the rows arrive, so that a million take no more memory than a few."""

import json
import sys
from itertools import chain, islice
from typing import Any

import click

from packhorse.cli import display
from packhorse.cli.options import connect, job_argument, json_option, scheduler_option
from packhorse.client.results import ResultTable

_ROWS_MEASURED = 1000
_WIDEST_COLUMN = 60


@click.command()
@job_argument
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
@scheduler_option
def results(job_id: int, as_csv: bool, as_json: bool) -> None:
    """List a job's runs, with how each ended and what it used. An array has a row for each element."""
    if as_csv and as_json:
        raise click.UsageError("Choose one of --csv and --json.")
    table = ResultTable(connect(), job_id)
    if as_json:
        _print_json(table)
    elif as_csv:
        display.print_csv(table.columns, table.rows())
    else:
        _print_text(table)


def _print_json(table: ResultTable) -> None:
    sys.stdout.write("[")
    for position, row in enumerate(table.dicts()):
        sys.stdout.write(f"{',' if position else ''}\n  {json.dumps(row)}")
    print("\n]")


def _print_text(table: ResultTable) -> None:
    """The first rows set the widths."""
    lines = ([_text(value) for value in row] for row in table.rows())
    first = [table.columns, *islice(lines, _ROWS_MEASURED)]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*first, strict=True)]
    for line in chain(first, lines):
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _text(value: Any) -> str:
    return "" if value is None else display.printable(str(value))

"""A run as one HTML page, with whatever is wrong at the top."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from msgspec import Struct

from packhorse.diagnostics import reading, results, steps
from packhorse.diagnostics.model import DiagnosticFindings, DiagnosticRun, PairFinding, RunFile, Step, Verdict

MAX_MAP_NODES = 64
_MAX_COLUMNS = 8
_MAX_MAP_NODES_WITH_FIGURES = 16
_SHADES = 5
_ORDER = [Verdict.FAILURE, Verdict.WARNING, Verdict.NO_RESULT, Verdict.COMPLETE, Verdict.SUCCESS]


class _Cell(Struct):
    style: str
    text: str
    title: str


class _HeatMap(Struct):
    title: str
    median: str
    cells: dict[results.Pair, _Cell]


def page(run: DiagnosticRun, findings: DiagnosticFindings, post_files: Mapping[str, RunFile]) -> str:
    nodes = dict(sorted(findings.nodes.items(), key=lambda each: (_ORDER.index(each[1].result), each[0])))
    mapped = sorted(list(nodes)[:MAX_MAP_NODES])
    pairs = results.pairs_of({name: nodes[name] for name in mapped})
    maps = [
        _heat_map("Latency, µs one way", pairs, lambda pair: pair.latency_us, 1),
        _heat_map("Bandwidth, MB/s", pairs, lambda pair: pair.megabytes_per_second, -1),
    ]
    maps = [each for each in maps if each.median]
    if pairs and not maps:
        maps = [_heat_map("Pairs", pairs, lambda _: None, 1)]
    return _template().render(
        run=run,
        findings=findings,
        nodes=nodes,
        columns=_columns(findings),
        mapped=mapped,
        maps=maps,
        with_figures=len(mapped) <= _MAX_MAP_NODES_WITH_FIGURES,
        own_report=_text(post_files, "Report.html"),
        printed=_text(post_files, steps.STEP_OUTPUTS[Step.POST]),
    )


@cache
def _template() -> Template:
    loader = PackageLoader(__package__ or "", "")
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return jinja.get_template("report.html")


def _text(files: Mapping[str, RunFile], name: str) -> str:
    file = reading.file_named(files, name)
    return reading.text_of(file.data) if file else ""


def _columns(findings: DiagnosticFindings) -> dict[str, str | None]:
    """The facts to show, each with the value that most nodes have, if any. Of many, those on which the nodes differ."""
    answers = [finding.facts for finding in findings.nodes.values() if finding.facts]
    keys = list(dict.fromkeys(key for facts in answers for key in facts))
    tallies = {key: Counter(facts.get(key) for facts in answers) for key in keys}
    if len(keys) > _MAX_COLUMNS:
        keys = [key for key in keys if len(tallies[key]) > 1][:_MAX_COLUMNS] or keys[:4]
    usual = {key: tallies[key].most_common(1)[0] for key in keys}
    return {key: value or "" if 2 * count > len(answers) else None for key, (value, count) in usual.items()}


def _heat_map(
    title: str, pairs: Mapping[results.Pair, PairFinding], figure_of: Callable[[PairFinding], float | None], worse: int
) -> _HeatMap:
    """Each shade is twice as bad as the one before, from the median on. `worse` is 1 if more is, and else -1."""
    figures = {pair: figure for pair, finding in pairs.items() if (figure := figure_of(finding))}
    median = statistics.median(figures.values() or [0])
    cells = {}
    for pair, finding in pairs.items():
        figure = figures.get(pair)
        shade = min(max(round(worse * math.log2(figure / median)), 0), _SHADES - 1) if figure else 0
        text = _figure(figure) if figure else "✗" if finding.error else "✓"
        style = "broken" if finding.error else f"shade{shade}"
        cells[pair] = _Cell(style, text, f"{pair[0]} to {pair[1]}: {finding.error or text}")
    return _HeatMap(title, _figure(median) if figures else "", cells)


def _figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1}f}"

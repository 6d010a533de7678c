"""Which nodes are at fault, given what each has found. Nothing here does any I/O."""

import statistics
from collections import Counter
from collections.abc import Container, Iterable, Mapping

from msgspec.structs import replace

from packhorse.diagnostics.model import DiagnosticFindings, NodeFinding, PairFinding, Verdict
from packhorse.model.text import plural

Findings = Mapping[str, NodeFinding]
Pair = tuple[str, str]

SLOW_FACTOR = 4
"""A pair is slow when it is this many times worse than the median."""

_SEVERITY = [Verdict.NO_RESULT, Verdict.COMPLETE, Verdict.SUCCESS, Verdict.WARNING, Verdict.FAILURE]
_NEGLIGIBLE_MICROSECONDS = 200
_LISTED = 5


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=_SEVERITY.index, default=Verdict.NO_RESULT)


def marked(finding: NodeFinding, verdict: Verdict, message: str) -> NodeFinding:
    """The finding, made at least this bad. What was wrong with it already is still said."""
    earlier = finding.message if finding.result in (Verdict.WARNING, Verdict.FAILURE) else ""
    return replace(finding, result=worst([finding.result, verdict]), message=f"{earlier} {message}".strip())


def summed_up(nodes: Findings, least: Verdict = Verdict.NO_RESULT, remark: str = "") -> DiagnosticFindings:
    result = worst([least, *(finding.result for finding in nodes.values())])
    alike = [name for name, finding in nodes.items() if finding.result is result]
    phrases = {Verdict.FAILURE: "failed", Verdict.WARNING: "had a warning"}
    if result in phrases:
        summary = (
            f"{len(alike):,} of {plural(len(nodes), 'node')} {phrases[result]}: {listing(alike)}." if alike else ""
        )
    else:
        verb = {Verdict.SUCCESS: "passed", Verdict.COMPLETE: "ran it"}.get(result, "gave no result")
        summary = f"{len(alike):,} of {plural(len(nodes), 'node')} {verb}."
    return DiagnosticFindings(result, f"{summary} {remark}".strip(), dict(nodes))


def listing(items: list[str], separator: str = ", ") -> str:
    more = len(items) - _LISTED
    return separator.join([*items[:_LISTED], f"and {more:,} more"] if more > 0 else items)


def consistency(nodes: Findings, answers: Mapping[str, Mapping[str, str]]) -> DiagnosticFindings:
    """Fails each node whose answer to some question is not the commonest.

    Where no answer is the commonest, the run fails and its nodes only get warnings, so that none is drained by chance.
    """
    tallies: dict[str, Counter[str | None]] = {}
    for answer in answers.values():
        for question, value in answer.items():
            tallies.setdefault(question, Counter())[value] += 1
    odd: dict[str, list[str]] = {}
    split: dict[str, list[str]] = {}
    for question, tally in sorted(tallies.items()):
        tally[None] = len(answers) - tally.total()
        (usual, most), (_, next_most) = tally.most_common(2)
        if not next_most:
            continue
        for name, answer in answers.items():
            own = answer.get(question)
            if most == next_most:
                split.setdefault(name, []).append(f"{question} is {_shown(own)}")
            elif own != usual:
                odd.setdefault(name, []).append(_difference(question, own, usual))
    judged = dict(nodes)
    for name, differences in odd.items():
        judged[name] = marked(judged[name], Verdict.FAILURE, f"Unlike most nodes: {listing(differences, '; ')}.")
    for name, differences in split.items():
        judged[name] = marked(judged[name], Verdict.WARNING, f"The nodes disagree. Here {listing(differences, '; ')}.")
    if split:
        return summed_up(judged, Verdict.FAILURE, "The nodes disagree, and no answer is the commonest.")
    return summed_up(judged)


def comparison(
    nodes: Findings, outputs: Mapping[str, str], expected: str, matches: Container[str]
) -> DiagnosticFindings:
    """Fails each node whose output is not among the `matches` for `expected`."""
    judged = dict(nodes)
    for name, output in outputs.items():
        if output not in matches:
            judged[name] = marked(nodes[name], Verdict.FAILURE, f"It printed {_shown(output)}, not {_shown(expected)}.")
    return summed_up(judged)


def by_pairs(nodes: Findings) -> DiagnosticFindings:
    """Fails the nodes that explain the failed pairs, and warns of those that explain the slow ones."""
    pairs = pairs_of(nodes)
    judged = dict(nodes)
    failed = {pair: finding.error for pair, finding in pairs.items() if finding.error}
    for verdict, adjective, troubles in ((Verdict.FAILURE, "failed", failed), (Verdict.WARNING, "slow", _slow(pairs))):
        for name, own in culprits(troubles).items():
            source, target = own[0]
            message = f"In {plural(len(own), f'{adjective} pair')}. From {source} to {target}: {troubles[own[0]]}"
            judged[name] = marked(judged[name], verdict, message)
    return summed_up(judged) if pairs else summed_up(judged, Verdict.WARNING, "No two nodes could try each other.")


def pairs_of(nodes: Findings) -> dict[Pair, PairFinding]:
    return {(name, peer): pair for name, node in nodes.items() for peer, pair in node.peers.items() if peer in nodes}


def culprits(bad: Iterable[Pair]) -> dict[str, list[Pair]]:
    """The nodes in the most bad pairs take the blame for those, and so on with the rest. Equals share it."""
    left = list(bad)
    blamed: dict[str, list[Pair]] = {}
    while left:
        counts = Counter(name for pair in left for name in pair)
        most = max(counts.values())
        for pair in left:
            for name in pair:
                if counts[name] == most:
                    blamed.setdefault(name, []).append(pair)
        left = [pair for pair in left if blamed.keys().isdisjoint(pair)]
    return blamed


def _slow(pairs: Mapping[Pair, PairFinding]) -> dict[Pair, str]:
    latencies = {pair: each.latency_us for pair, each in pairs.items() if each.latency_us}
    rates = {pair: each.megabytes_per_second for pair, each in pairs.items() if each.megabytes_per_second}
    latency, rate = (statistics.median(figures.values() or [0]) for figures in (latencies, rates))
    limit = max(latency * SLOW_FACTOR, latency + _NEGLIGIBLE_MICROSECONDS)
    late = {
        pair: f"{own:,.0f} µs against a median of {latency:,.0f}." for pair, own in latencies.items() if own > limit
    }
    thin = {pair: own for pair, own in rates.items() if own < rate / SLOW_FACTOR}
    return late | {pair: f"{own:,.1f} MB/s against a median of {rate:,.1f}." for pair, own in thin.items()}


def _difference(question: str, own: str | None, usual: str | None) -> str:
    if own and usual and "\n" in own + usual:
        lines = zip([*own.split("\n"), None], [*usual.split("\n"), None], strict=False)
        number, (own, usual) = next((n, both) for n, both in enumerate(lines, 1) if both[0] != both[1])
        question = f"line {number} of {question}"
    return f"{question} is {_shown(own)}, not {_shown(usual)}"


def _shown(value: str | None) -> str:
    if value is None:
        return "absent"
    return f"{value[:100]!r}..." if len(value) > 100 else repr(value)

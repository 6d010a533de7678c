import os

from packhorse.diagnostics.model import NodeFinding, Verdict
from packhorse.diagnostics.probing import Probe, built_in, concluded, text


@built_in(
    11,
    "Services",
    "Service Loading",
    text("services", "Their names, with commas between. By default all that the node finds."),
)
def serviceloading(probe: Probe) -> NodeFinding:
    """Each node can load the registered services, as a session's host would."""
    from packhorse.soa import loading, registration

    search_path = os.environ.get(registration.PATH_VARIABLE, "")
    names = probe.names("services") or [entry.name for entry in registration.listing(search_path) if entry.name]
    if not names:
        return NodeFinding(Verdict.COMPLETE, f"It finds no service along {search_path!r}.")
    problems = {name: loading.problem_with(name) for name in dict.fromkeys(names)}
    facts = {name: "Fails" if problem else "Loads" for name, problem in problems.items()}
    return concluded([f"{name}: {problem}" for name, problem in problems.items() if problem], facts=facts)

import time

from packhorse.diagnostics.model import NodeFinding
from packhorse.diagnostics.probing import Probe, built_in, concluded, number
from packhorse.model.api import Health

_SAMPLES = 8


@built_in(5, "System", "Clock Skew", number("tolerance", "The most that they may differ, in milliseconds.", 1000))
def clockskew(probe: Probe) -> NodeFinding:
    """Each node's clock agrees with the head's."""
    doubt, skew = min(_sample(probe) for _ in range(_SAMPLES))
    message = f"Its clock is {abs(skew):,.0f} ms {'ahead of' if skew > 0 else 'behind'} the head's."
    problems = [message] if abs(skew) - doubt > int(probe.values["tolerance"]) else []
    return concluded(problems, facts={"Ahead of the head": f"{skew:,.1f} ± {doubt:,.1f} ms"})


def _sample(probe: Probe) -> tuple[float, float]:
    """In milliseconds. The head read its clock at some time during the call, which bounds the error."""
    before = time.time()
    theirs = probe.head.client.transport.call("GET", "/health", Health).time.timestamp()
    after = time.time()
    return abs(after - before) / 2 * 1000, ((before + after) / 2 - theirs) * 1000

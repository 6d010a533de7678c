"""Sizes the thread pools of numerical libraries, many of which count the machine's cores and not the run's."""

import re
from collections.abc import Mapping

from packhorse.model.protocol.messages import Start
from packhorse.model.spec.syntaxes import syntax_of

_OPENMP = "OMP_NUM_THREADS"
_VARIABLES = (
    _OPENMP,
    *(f"{library}_NUM_THREADS" for library in ("MKL", "OPENBLAS", "BLIS", "NUMEXPR", "RAYON")),
)
_RECORD = "PACKHORSE_THREAD_POOLS"
"""The count and the variables that were set to it, which a job that the run submits must not take for its caller's."""
_MOST_FOR_NUMEXPR = 64
"""Above this it reports an error."""
_LAUNCHER = re.compile(r"\b(mpiexec|mpirun|srun|torchrun)\b")


def variables(order: Start, given: Mapping[str, str | None]) -> dict[str, str]:
    """Whoever sets OpenMP's variable means it for the others too, which would override it."""
    if not syntax_of(order.task).sizes_thread_pools or _OPENMP in given or not order.cores:
        return {}
    command = order.task.command
    if (
        order.step
        or len(order.nodes) > 1
        or _LAUNCHER.search(command if isinstance(command, str) else " ".join(command))
    ):
        return {}  # Its cores are for ranks.
    count, names = len(order.cores), [name for name in _VARIABLES if name not in given]
    names = [name for name in names if count <= _MOST_FOR_NUMEXPR or name != "NUMEXPR_NUM_THREADS"]
    return dict.fromkeys(names, str(count)) | {_RECORD: " ".join([str(count), *names])}


def stale(inherited: Mapping[str, str | None]) -> set[str]:
    """Those of a run's variables that are still as they were set for that run."""
    count, *names = (inherited.get(_RECORD) or "").split(" ")
    return {_RECORD, *(name for name in names if inherited.get(name) == count)}

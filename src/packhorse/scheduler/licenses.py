"""Licences, counted over the whole cluster. A feature that the parameter Licenses does not list is not counted."""

from collections.abc import Iterator, Mapping

from packhorse.model.grammar import license_counts
from packhorse.model.specs import JobSpec
from packhorse.model.values import INT32_MAX
from packhorse.scheduler.state import Cluster, Job


def recount(cluster: Cluster, job: Job) -> None:
    """A job has its licences for as long as it has a node."""
    counts = license_counts(job.spec.licenses) if job.holdings else {}
    held = {feature: count or job.held for feature, count in counts.items()}
    cluster.licenses_out.subtract(job.licenses_held)
    cluster.licenses_out.update(held)
    job.licenses_held = held


def counted(cluster: Cluster, spec: JobSpec) -> Iterator[tuple[str, int | None, int]]:
    """Each feature, how many the job takes (None: one for each unit), and how many there are."""
    totals = {name.lower(): total for name, total in cluster.settings.licenses.items()}
    return ((name, count, totals[name]) for name, count in license_counts(spec.licenses).items() if name in totals)


def most_units(cluster: Cluster, job: Job, claimed: Mapping[str, int]) -> int:
    """How many units the job may hold with the licences that are neither out nor `claimed` by jobs before it."""
    most = INT32_MAX
    for feature, count, total in counted(cluster, job.spec) if job.spec.licenses else ():
        left = total - cluster.licenses_out[feature] - claimed.get(feature, 0)
        if count is None:
            most = min(most, max(0, job.held + left))
        elif left < count and not job.holdings:
            most = 0
    return most


def lacking(cluster: Cluster, job: Job, units: int) -> dict[str, int]:
    """How many more of each feature the job needs in order to hold `units`. Nothing, if it could never have them."""
    wanted = [(feature, count or units, total) for feature, count, total in counted(cluster, job.spec)]
    if any(count > total for _, count, total in wanted):
        return {}
    return {feature: max(0, count - job.licenses_held.get(feature, 0)) for feature, count, _ in wanted}

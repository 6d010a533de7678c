"""Licences, counted over the whole cluster. A feature that the parameter Licenses does not list has no limit."""

from collections.abc import Collection, Iterator, Mapping

from packhorse.model.errors import InvalidRequest
from packhorse.model.reasons import PendingCode, PendingReason, Shortage
from packhorse.model.spec.grammar import license_counts
from packhorse.model.spec.specs import JobSpec
from packhorse.model.spec.values import INT32_MAX
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.requirements import Ask
from packhorse.scheduler.state import Job, Meter

_KIND = "license"


class Licenses:
    """The Limit with a meter for each feature."""

    serves_in_order = True

    def queue_key(self, cluster: Cluster, job: Job) -> tuple[str, ...]:
        return job.spec.licenses

    def charge(self, cluster: Cluster, job: Job, units: int) -> dict[Meter, int]:
        return {(_KIND, feature): count or units for feature, count in license_counts(job.spec.licenses).items()}

    def headroom(self, cluster: Cluster, job: Job, reserved: Mapping[Meter, int]) -> int:
        most = INT32_MAX
        for feature, count, total in _listed(cluster, job.spec):
            left = total - cluster.charges[_KIND, feature] - reserved.get((_KIND, feature), 0)
            if count is None:
                most = min(most, max(min(job.held, job.minimum), job.held + left))
            elif left < count and not job.allocations:
                most = 0
        return most

    def reason(self, cluster: Cluster, job: Job, units: int, reserved: Mapping[Meter, int]) -> PendingReason | None:
        if self.headroom(cluster, job, reserved) >= units:
            return None
        shortages = []
        for feature, count, total in _listed(cluster, job.spec):
            meter = _KIND, feature
            wanted, in_use, awaited = count or units, cluster.charges[meter], reserved.get(meter, 0)
            if wanted - job.charges.get(meter, 0) > total - in_use - awaited:
                shortages.append(Shortage(feature, wanted, total, in_use, awaited))
        return PendingReason(PendingCode.LICENSES, shortages=tuple(shortages))

    def admits(self, cluster: Cluster, job: Job, slots: Mapping[str, Collection[int]]) -> bool:
        return True

    def refusal(self, cluster: Cluster, job: Job, ask: Ask) -> InvalidRequest | None:
        if ask.spec.licenses:
            for feature, count, total in _listed(cluster, ask.spec):
                if (count or ask.units) > total:
                    problem = f"It needs more {feature} licences than the {total} that the cluster has."
                    return InvalidRequest(problem, field="licenses")
        return None


def _listed(cluster: Cluster, spec: JobSpec) -> Iterator[tuple[str, int | None, int]]:
    """Each feature, how many the job takes (None: one for each unit), and how many there are."""
    totals = {name.lower(): total for name, total in cluster.settings.licenses.items()}
    return ((name, count, totals[name]) for name, count in license_counts(spec.licenses).items() if name in totals)

"""Licences and the other resources that are counted over the whole cluster.

A job holds those of its SoftwareLicense, and each run those of its Consumables. Both draw on the same meters. A feature
that the parameter Licenses does not list has no limit here.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping

from packhorse.model.claims import Claim
from packhorse.model.errors import InvalidRequest, suggestion
from packhorse.model.reasons import PendingCode, PendingReason, Shortage
from packhorse.model.spec.grammar import license_counts
from packhorse.model.spec.specs import JobSpec
from packhorse.model.spec.values import INT32_MAX
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.requirements import LOOK_AHEAD, Ask
from packhorse.scheduler.state import Job, Meter

_KIND = "license"


class Licenses:
    """The Limit with a meter for each feature."""

    serves_in_order = True

    def queue_key(self, cluster: Cluster, job: Job) -> Hashable:
        return (job.spec.licenses, *job.spec.consumables.items()) if job.spec.consumables else job.spec.licenses

    def charge(self, cluster: Cluster, job: Job, units: int, new_runs: int) -> dict[Meter, int]:
        amounts = {feature: count or units for feature, count in license_counts(job.spec.licenses).items()}
        for name, count in job.spec.consumables.items():
            amounts[name] = job.footprint.counts.get(name, 0) + new_runs * count
        return {(_KIND, name): amount for name, amount in amounts.items()}

    def headroom(self, cluster: Cluster, job: Job, reserved: Mapping[Meter, int]) -> int:
        most = INT32_MAX
        for feature, count, total in _listed(cluster, job.spec):
            left = total - cluster.charges[_KIND, feature] - reserved.get((_KIND, feature), 0)
            if count is None:
                most = min(most, max(min(job.held, job.minimum), job.held + left))
            elif left < count and not job.allocations:
                most = 0
        if (runs := runs_left(cluster, job, reserved)) == 0:
            return min(most, max(job.busy, min(job.held, job.minimum)))
        widths = (job.task(task_id).spec.unit_range[1] for task_id in job.graph.ready[:LOOK_AHEAD])
        return most if runs == INT32_MAX else min(most, max(job.minimum, job.busy + runs * max(widths, default=1)))

    def reason(self, cluster: Cluster, job: Job, units: int, reserved: Mapping[Meter, int]) -> PendingReason | None:
        if self.headroom(cluster, job, reserved) >= units and runs_left(cluster, job, reserved):
            return None
        shortages = []
        for feature, count, total in _listed(cluster, job.spec):
            meter = _KIND, feature
            wanted, in_use, awaited = count or units, cluster.charges[meter], reserved.get(meter, 0)
            if wanted - job.charges.get(meter, 0) > total - in_use - awaited:
                shortages.append(Shortage(feature, wanted, total, in_use, awaited))
        for name, count, total in _of_each_run(cluster, job.spec):
            in_use, awaited = cluster.charges[_KIND, name], reserved.get((_KIND, name), 0)
            if count > total - in_use - awaited:
                shortages.append(Shortage(name, count, total, in_use, awaited))
        return PendingReason(PendingCode.LICENSES, shortages=tuple(shortages))

    def admits(
        self, cluster: Cluster, job: Job, slots: Mapping[str, Collection[int]], claims: Collection[Claim]
    ) -> bool:
        return True

    def refusal(self, cluster: Cluster, job: Job, ask: Ask) -> InvalidRequest | None:
        if ask.spec.licenses:
            for feature, count, total in _listed(cluster, ask.spec):
                if (count or ask.units) > total:
                    problem = f"It needs more {feature} licences than the {total} that the cluster has."
                    return InvalidRequest(problem, field="licenses")
        return _refusal_of_consumables(cluster, ask.spec) if ask.spec.consumables else None


def runs_left(cluster: Cluster, job: Job, reserved: Mapping[Meter, int]) -> int:
    """How many more of the job's runs could have their consumables."""
    most = INT32_MAX
    for name, count, total in _of_each_run(cluster, job.spec):
        most = min(most, max(0, total - cluster.charges[_KIND, name] - reserved.get((_KIND, name), 0)) // count)
    return most


def used(cluster: Cluster) -> dict[str, int]:
    return {name: cluster.charges[_KIND, name.lower()] for name in cluster.settings.licenses}


def _refusal_of_consumables(cluster: Cluster, spec: JobSpec) -> InvalidRequest | None:
    settings = cluster.settings
    known = {*map(str.lower, settings.licenses), *(key.rpartition("/")[2] for key in settings.node_resources)}
    if unknown := min(spec.consumables.keys() - known, default=None):
        advice = suggestion(unknown, known) or " The parameter NodeResources or Licenses must declare it."
        return InvalidRequest(f"There is no resource {unknown!r}.{advice}", field="consumables")
    for name, count, total in _of_each_run(cluster, spec):
        if count > total:
            return InvalidRequest(f"A run needs {name}={count}, and the cluster has {total}.", field="consumables")
    return None


def _of_each_run(cluster: Cluster, spec: JobSpec) -> Iterator[tuple[str, int, int]]:
    for name, total in cluster.settings.licenses.items() if spec.consumables else ():
        if count := spec.consumables.get(name.lower()):
            yield name.lower(), count, total


def _listed(cluster: Cluster, spec: JobSpec) -> Iterator[tuple[str, int | None, int]]:
    """Each feature, how many the job takes (None: one for each unit), and how many there are."""
    totals = {name.lower(): total for name, total in cluster.settings.licenses.items()}
    return ((name, count, totals[name]) for name, count in license_counts(spec.licenses).items() if name in totals)

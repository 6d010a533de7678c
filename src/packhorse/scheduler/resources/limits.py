"""Limits on what jobs may hold together, wherever they run. To add one, write a Limit and list it in `_LIMITS`."""

from collections.abc import Hashable, Mapping
from typing import Protocol

from packhorse.model.errors import InvalidRequest
from packhorse.model.reasons import PendingReason
from packhorse.model.spec.specs import JobSpec
from packhorse.model.spec.values import INT32_MAX
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.resources.licenses import Licenses
from packhorse.scheduler.state import Job, Meter


class Limit(Protocol):
    """A rule with no state of its own. What is in use is in `Cluster.charges` and `Job.charges`, by meter.

    `reserved` is what the jobs before this one in the queue wait for.
    """

    def queue_key(self, cluster: Cluster, job: Job) -> Hashable:
        """A value that is equal for the jobs which the limit treats alike, and false if it does not apply."""

    def charge(self, job: Job, units: int) -> dict[Meter, int]:
        """What the job is charged while it holds that many units."""

    def headroom(self, cluster: Cluster, job: Job, reserved: Mapping[Meter, int]) -> int:
        """The most units that the job may hold."""

    def reason(self, cluster: Cluster, job: Job, units: int, reserved: Mapping[Meter, int]) -> PendingReason:
        """Why it may not hold `units`, which is more than its headroom."""

    def refusal(self, cluster: Cluster, job: Job, spec: JobSpec, units: int) -> InvalidRequest | None:
        """Why the job could not hold `units` with that spec even if no other held anything."""


_LIMITS: tuple[Limit, ...] = (Licenses(),)


def queue_key(cluster: Cluster, job: Job) -> tuple[Hashable, ...]:
    """The keys of all the limits. It is empty if none applies."""
    keys: tuple[Hashable, ...] = ()
    for limit in _LIMITS:
        if key := limit.queue_key(cluster, job):
            keys += (limit, key)
    return keys


def recharge(cluster: Cluster, job: Job) -> None:
    """Bring the charges up to date with what the job holds. It is charged for as long as it has a node."""
    charges: dict[Meter, int] = {}
    for limit in _LIMITS:
        if job.allocations and limit.queue_key(cluster, job):
            charges |= limit.charge(job, job.held)
    if charges != job.charges:
        cluster.charges.subtract(job.charges)
        cluster.charges.update(charges)
        job.charges = charges


def headroom(cluster: Cluster, job: Job, reserved: Mapping[Meter, int]) -> int:
    most = INT32_MAX
    for limit in _LIMITS:
        if limit.queue_key(cluster, job):
            most = min(most, limit.headroom(cluster, job, reserved))
    return most


def reason(cluster: Cluster, job: Job, units: int, reserved: Mapping[Meter, int]) -> PendingReason | None:
    """The reason of the first limit that keeps the job from holding `units`."""
    for limit in _LIMITS:
        if limit.queue_key(cluster, job) and limit.headroom(cluster, job, reserved) < units:
            return limit.reason(cluster, job, units, reserved)
    return None


def lacking(cluster: Cluster, job: Job, units: int) -> dict[Meter, int]:
    """What more the job must be charged to hold `units`. It reserves nothing of a limit that it could never meet."""
    more = {}
    for limit in _LIMITS:
        if limit.queue_key(cluster, job) and not limit.refusal(cluster, job, job.spec, units):
            for meter, amount in limit.charge(job, units).items():
                more[meter] = max(0, amount - job.charges.get(meter, 0))
    return more


def refusal(cluster: Cluster, job: Job, spec: JobSpec, units: int) -> InvalidRequest | None:
    for limit in _LIMITS:
        if error := limit.refusal(cluster, job, spec, units):
            return error
    return None

"""Limits on what jobs may hold together, wherever they run. To add one, write a Limit and list it in `_LIMITS`."""

from collections.abc import Collection, Hashable, Mapping
from typing import Protocol

from packhorse.model.claims import Claim
from packhorse.model.errors import InvalidRequest
from packhorse.model.reasons import PendingReason
from packhorse.model.spec.values import INT32_MAX
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.requirements import Ask
from packhorse.scheduler.resources import core_hours
from packhorse.scheduler.resources.licenses import Licenses
from packhorse.scheduler.resources.quotas import Quotas
from packhorse.scheduler.state import Job, Meter


class Limit(Protocol):
    """A rule with no state of its own. What is in use is in `Cluster.charges` and `Job.charges`, by meter.

    `reserved` is what the jobs before this one in the queue wait for.
    """

    serves_in_order: bool
    """Whether a job that waits for it keeps the jobs behind from taking what it waits for."""

    def queue_key(self, cluster: Cluster, job: Job) -> Hashable:
        """A value that is equal for the jobs which the limit treats alike, and false if it does not apply."""

    def charge(self, cluster: Cluster, job: Job, units: int, new_runs: int) -> dict[Meter, int]:
        """What the job is charged while it holds that many units, and has so many more runs than now."""

    def headroom(self, cluster: Cluster, job: Job, reserved: Mapping[Meter, int]) -> int:
        """The most units that the job may hold. It gives back any more as its attempts end."""

    def reason(self, cluster: Cluster, job: Job, units: int, reserved: Mapping[Meter, int]) -> PendingReason | None:
        """Why it may not hold `units`, if it may not."""

    def admits(
        self, cluster: Cluster, job: Job, slots: Mapping[str, Collection[int]], claims: Collection[Claim]
    ) -> bool:
        """Whether it may take these free slots, by node, and claims. They are in its headroom, but nodes differ."""

    def refusal(self, cluster: Cluster, job: Job, ask: Ask) -> InvalidRequest | None:
        """Why the job could not have that even if no other held anything."""


_LIMITS: tuple[Limit, ...] = (Quotas(), Licenses())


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
            charges |= limit.charge(cluster, job, job.held, 0)
    if charges != job.charges:
        cluster.charges.subtract(job.charges)
        cluster.charges.update(charges)
        core_hours.follow(cluster, {**job.charges, **charges})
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
        if limit.queue_key(cluster, job) and (found := limit.reason(cluster, job, units, reserved)):
            return found
    return None


def lacking(cluster: Cluster, job: Job, units: int) -> dict[Meter, int]:
    """What more the job must be charged to hold `units`. It reserves nothing of a limit that it could never meet."""
    more = {}
    for limit in (limit for limit in _LIMITS if limit.queue_key(cluster, job)):
        if not limit.serves_in_order:
            if limit.reason(cluster, job, units, {}):
                return {}
        elif not limit.refusal(cluster, job, Ask(job.spec, job.run_as, job.unit, units, ())):
            for meter, amount in limit.charge(cluster, job, units, 1).items():
                more[meter] = max(0, amount - job.charges.get(meter, 0))
    return more


def admits(cluster: Cluster, job: Job, slots: Mapping[str, Collection[int]], claims: Collection[Claim]) -> bool:
    return all(limit.admits(cluster, job, slots, claims) for limit in _LIMITS if limit.queue_key(cluster, job))


def refusal(cluster: Cluster, job: Job, ask: Ask) -> InvalidRequest | None:
    for limit in _LIMITS:
        if error := limit.refusal(cluster, job, ask):
            return error
    return None

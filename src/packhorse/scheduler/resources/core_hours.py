"""How many core-seconds each user or project with a cap on them has used in the present period.

A tally is stored whenever its rate changes, so it is exact after a restart.
"""

from collections.abc import Iterable

from packhorse.model.quotas import Period
from packhorse.model.reasons import Cap
from packhorse.model.records import Tally
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.state import Meter


def period_of(cluster: Cluster, subject: str) -> Period:
    return cluster.quotas.of(subject).period or Period.MONTH


def used(cluster: Cluster, subject: str) -> float:
    if (tally := cluster.quotas.tallies.get(subject)) is None:
        return 0
    start = tally.period.around(cluster.wall)[0].timestamp()
    if tally.time < start:
        return tally.cores * (cluster.wall - start)
    return tally.core_seconds + tally.cores * max(0, cluster.wall - tally.time)


def restart_at(cluster: Cluster, subject: str, core_seconds: float, *, tightened: bool = False) -> None:
    """Count on from this much, at the rate of the cores that are held now."""
    old, cores = cluster.quotas.tallies.get(subject), cluster.charges[Cap.CORE_HOURS, subject]
    tightened_at = old.tightened_at if old else 0
    period, now = period_of(cluster, subject), cluster.wall
    tally = Tally(period, now, core_seconds, cores, now if tightened else tightened_at)
    cluster.quotas.tallies[subject] = cluster.changes.tallies[subject] = tally


def follow(cluster: Cluster, meters: Iterable[Meter]) -> None:
    """After the charges on these meters have changed."""
    for kind, subject in meters:
        if kind == Cap.CORE_HOURS:
            restart_at(cluster, subject, used(cluster, subject))


def forget(cluster: Cluster, subject: str) -> None:
    del cluster.quotas.tallies[subject]
    cluster.changes.tallies[subject] = None

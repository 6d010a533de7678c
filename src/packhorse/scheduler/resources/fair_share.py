"""How much each user has had lately, in slot-seconds that count for less as they age."""

import math

from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.state import Share

HORIZON_SECONDS = 60
"""What a user holds counts as used for this long already, or the lead would change hands with every attempt."""
_FORGOTTEN = 1e-3


def charge(cluster: Cluster, user: str, slots: float) -> None:
    """The user now holds this many more."""
    share = cluster.shares.get(user) or cluster.shares.setdefault(user, Share(user=user, as_of=cluster.now))
    _bring_up_to_date(cluster, share)
    share.slots = round(share.slots + slots, 6)  # Parts of GPUs must add up to nothing again.
    share.unsaved = True


def use(cluster: Cluster, user: str) -> float:
    return _use_now(cluster, cluster.shares[user]) if user in cluster.shares else 0


def standing(cluster: Cluster, user: str) -> float:
    """The lowest goes first."""
    share = cluster.shares.get(user)
    return use(cluster, user) + share.slots * HORIZON_SECONDS if share else 0


def save(cluster: Cluster) -> None:
    """Now and then, rather than with every change. A crash forgives what was used since."""
    for share in list(cluster.shares.values()):
        if share.slots or share.unsaved:
            share.time, share.unsaved = cluster.wall, False
            cluster.changes.shares[share.user] = _bring_up_to_date(cluster, share)
        elif use(cluster, share.user) < _FORGOTTEN:
            del cluster.shares[share.user]
            cluster.changes.shares[share.user] = None


def _bring_up_to_date(cluster: Cluster, share: Share) -> Share:
    share.use, share.as_of = _use_now(cluster, share), max(share.as_of, cluster.now)
    return share


def _use_now(cluster: Cluster, share: Share) -> float:
    lifetime = cluster.settings.fair_share_days * 86_400 / math.log(2)
    faded = -math.expm1(min(0, share.as_of - cluster.now) / lifetime)
    return share.use + (share.slots * lifetime - share.use) * faded

"""The bodies and replies of /api/v1/quotas."""

from msgspec import UNSET, Struct, UnsetType

from packhorse.model.api.common import Request
from packhorse.model.quotas import Hours, Limit, Period, Quota
from packhorse.model.spec.values import Names


class QuotaChange(Request, kw_only=True):
    """What is left out stays as it is, null removes a cap, and -1 is no limit whatever the default says."""

    subject: str
    """`user:NAME` or `project:NAME`. The name `*` is the default for each."""
    cores: Limit | UnsetType | None = UNSET
    gpus: Limit | UnsetType | None = UNSET
    memory_mb: Limit | UnsetType | None = UNSET
    jobs: Limit | UnsetType | None = UNSET
    core_hours: Hours | UnsetType | None = UNSET
    period: Period | UnsetType | None = UNSET
    members: Names | UnsetType | None = UNSET

    @classmethod
    def removing(cls, subject: str) -> "QuotaChange":
        return cls(subject=subject, **dict.fromkeys(Quota.__struct_fields__))


class QuotaInfo(Struct, kw_only=True):
    subject: str
    stated: Quota
    """Empty for a user or a project that is listed only because it uses some of the default."""
    effective: Quota
    """With what it takes from the default."""
    used: Quota
    """Of each cap that applies, what is held now, or has been used in this period."""

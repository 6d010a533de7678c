"""Setting, removing and listing quotas. No change to one stops any work, but running out of core-hours does."""

from msgspec import UNSET, structs

from packhorse.model.api import Receipt
from packhorse.model.api.quotas import QuotaInfo
from packhorse.model.claims import as_gpus
from packhorse.model.errors import InvalidRequest, NotFound, suggestion
from packhorse.model.quotas import EACH, PROJECT, UNLIMITED, Quota, default_for
from packhorse.model.reasons import Cap, EndCause
from packhorse.model.records import HOUR, Disposition
from packhorse.model.spec.states import TaskState, TaskType
from packhorse.scheduler import events
from packhorse.scheduler.cluster import Alarm, Cluster
from packhorse.scheduler.execution import leases, signals
from packhorse.scheduler.resources import core_hours, limits, quotas
from packhorse.scheduler.state import Job

_REVIEW_SECONDS = 60


def change(cluster: Cluster, event: events.ChangeQuota) -> Receipt:
    subject, stated = event.change.subject, cluster.quotas.stated
    values = {name: value for name in Quota.__struct_fields__ if (value := getattr(event.change, name)) is not UNSET}
    quota = structs.replace(stated.get(subject, Quota()), **values)
    if quota.members is not None and not subject.startswith(PROJECT):
        raise InvalidRequest("Only a project has members.", field="members")
    if UNLIMITED < (quota.core_hours or 0) < 0:
        raise InvalidRequest("Core-hours cannot be below 0.", field="core_hours")
    former = {name: _core_seconds(cluster, name) for name in cluster.quotas.tallies}
    if quota != Quota():
        stated[subject] = quota
    elif stated.pop(subject, None) is None:
        raise NotFound(f"There is no quota for {subject}.{suggestion(subject, stated)}")
    cluster.changes.quotas[subject] = stated.get(subject)
    derive(cluster)

    counted = {name: tally.period for name, tally in cluster.quotas.tallies.items()}
    for job in cluster.jobs.values():
        limits.recharge(cluster, job)
    for name in sorted({*cluster.quotas.tallies, *(name for used in event.used.values() for name in used)}):
        period = core_hours.period_of(cluster, name)
        if (total := _core_seconds(cluster, name)) is None:
            if name in cluster.quotas.tallies:
                core_hours.forget(cluster, name)
        elif counted.get(name) is not period:
            core_hours.restart_at(cluster, name, event.used.get(period, {}).get(name, 0), tightened=True)
        elif total < (former[name] or 0):
            core_hours.restart_at(cluster, name, core_hours.used(cluster, name), tightened=True)
    cluster.touch_submitted()
    return Receipt(notes=_notes(cluster, subject))


def derive(cluster: Cluster) -> None:
    """Fill in each quota from its default."""
    stated = cluster.quotas.stated
    cluster.quotas.effective = {
        subject: structs.replace(
            stated.get(default_for(subject), Quota()),
            **{name: value for name, value in structs.asdict(quota).items() if value is not None},
        )
        for subject, quota in stated.items()
    }
    _look_again(cluster)


def review(cluster: Cluster) -> None:
    """Core-hours are set aside for a job with a run-time limit. One without could go on using them for ever."""
    for jobs in list(cluster.holders.by_priority.values()):
        for job in [job for job in jobs.values() if not job.spec.runtime]:
            for subject, cap, total in quotas.caps_on(cluster, job.spec, job.run_as):
                if cap is Cap.CORE_HOURS and core_hours.used(cluster, subject) >= total:
                    _preempt(cluster, job, subject)
    _look_again(cluster)


def _preempt(cluster: Cluster, job: Job, subject: str) -> None:
    """It counts as a fault, so that a run which no period is enough for is not repeated for ever."""
    message, since = f"The core-hours of {subject} are used up.", cluster.quotas.tallies[subject].tightened_at
    stopped = [
        lease
        for lease in job.leases.values()
        if lease.start_time > since
        and not lease.disposition_of(0)
        and lease.task.spec.type is not TaskType.NODE_RELEASE
    ]
    if stopped:
        cluster.note(job, message)
        signals.warn(cluster, job, stopped)
    for lease in stopped:
        leases.stop(cluster, lease, Disposition(TaskState.QUEUED, message, EndCause.PREEMPTION, faults=1))


def _core_seconds(cluster: Cluster, subject: str) -> int | None:
    return dict(quotas.caps_of(cluster.quotas.of(subject))).get(Cap.CORE_HOURS)


def _look_again(cluster: Cluster) -> None:
    """A new period lets jobs start with no other event. It begins by the wall clock, which may step, so look often."""
    if any(quota.core_hours is not None for quota in cluster.quotas.stated.values()):
        cluster.agenda.dirty = True
        for job in cluster.holders.idlers.values():  # Idle cores go back once the hours are used up.
            cluster.touch(job)
        cluster.timers.set((Alarm.QUOTAS, 0), cluster.now + _REVIEW_SECONDS)


def listing(cluster: Cluster) -> list[QuotaInfo]:
    holders = (subject for (kind, subject), amount in cluster.charges.items() if amount and kind in tuple(Cap))
    spenders = (subject for subject in cluster.quotas.tallies if core_hours.used(cluster, subject))
    return [_info(cluster, subject) for subject in sorted({*cluster.quotas.stated, *holders, *spenders})]


def _info(cluster: Cluster, subject: str) -> QuotaInfo:
    effective = cluster.quotas.of(subject)
    caps = () if subject.endswith(":" + EACH) else quotas.caps_of(effective)
    used = Quota(**{cap.value: _used(cluster, subject, cap) for cap, _ in caps})  # type: ignore[arg-type]
    stated = cluster.quotas.stated.get(subject, Quota())
    return QuotaInfo(subject=subject, stated=stated, effective=effective, used=used)


def _used(cluster: Cluster, subject: str, cap: Cap) -> float:
    if cap is Cap.GPUS:
        return as_gpus(cluster.charges[cap, subject])
    return core_hours.used(cluster, subject) / HOUR if cap is Cap.CORE_HOURS else cluster.charges[cap, subject]


def _notes(cluster: Cluster, subject: str) -> list[str]:
    over = [
        each.subject
        for each in listing(cluster)
        if subject in (each.subject, default_for(each.subject))
        and any(0 <= (getattr(each.effective, cap) or 0) < (getattr(each.used, cap) or 0) for cap in Cap)
    ]
    return [f"Running work is not stopped, so {', '.join(over[:20])} is above the quota for now."] if over else []

"""Quotas: caps on what all the jobs of one account, or of one project, hold together."""

import math
from bisect import bisect_right
from collections.abc import Collection, Hashable, Iterator, Mapping
from functools import partial

from packhorse.model import wording
from packhorse.model.claims import GPU_PARTS, Claim
from packhorse.model.errors import InvalidRequest
from packhorse.model.quotas import EACH, PROJECT, UNLIMITED, USER, Quota
from packhorse.model.reasons import Cap, PendingCode, PendingReason, Shortage
from packhorse.model.records import HOUR
from packhorse.model.spec.specs import JobSpec
from packhorse.model.spec.states import JobType, Unit
from packhorse.model.spec.values import INT32_MAX
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.requirements import LOOK_AHEAD, Ask
from packhorse.scheduler.resources import core_hours, quota_costs
from packhorse.scheduler.resources.quota_costs import Cost
from packhorse.scheduler.state import Job, Meter

# What jobs with run-time limits may yet use is their cores times their deadlines, less their cores times now.
_TIMED_CORES, _TIMED_DEADLINES = "timed cores", "timed deadlines"
_CAPS = tuple(Cap)
_SCALES = {Cap.CORE_HOURS: HOUR, Cap.GPUS: GPU_PARTS}


class Quotas:
    """The Limit with a meter for each cap of each subject. That of core-hours has the cores, which are its rate."""

    serves_in_order = False

    def queue_key(self, cluster: Cluster, job: Job) -> Hashable:
        if not cluster.quotas.stated:
            return None
        caps = tuple(caps_on(cluster, job.spec, job.run_as))
        return caps and (caps, any(cap is Cap.CORE_HOURS for _, cap, _ in caps) and job.spec.runtime)

    def charge(self, cluster: Cluster, job: Job, units: int, new_runs: int) -> dict[Meter, int]:
        held, charges = quota_costs.held(job), dict[Meter, int]()
        for subject, cap, _ in caps_on(cluster, job.spec, job.run_as):
            charges[cap, subject] = amount = held[_held_as(cap)]
            if cap is Cap.CORE_HOURS and job.spec.runtime:
                charges[_TIMED_CORES, subject] = amount
                charges[_TIMED_DEADLINES, subject] = amount * int(cluster.wall + _seconds_left(cluster, job))
        return charges

    def headroom(self, cluster: Cluster, job: Job, reserved: Mapping[Meter, int]) -> int:
        """Under a cap that was lowered, a job keeps its minimum. It keeps nothing once the core-hours are used up."""
        estimate, most = quota_costs.estimate(cluster, job, _next_ask(job)), INT32_MAX
        for subject, cap, total in caps_on(cluster, job.spec, job.run_as):
            if cap is Cap.JOBS and job.allocations:
                continue
            if _evades(job.spec, cap):
                most = 0
            left = total - _in_use(cluster, subject, cap)
            if cap is Cap.CORE_HOURS:
                if core_hours.used(cluster, subject) >= total:
                    return 0
                if not job.spec.runtime:
                    continue
                left = math.floor(left / _seconds_left(cluster, job))
            cost = partial(estimate.cost, _held_as(cap))
            # A job that costs nothing of one thing does not wait because others hold too much of it.
            most = min(most, bisect_right(range(INT32_MAX), max(0, cost(job.held) + left), key=cost) - 1)
            if cap is Cap.GPUS and max(0, left) < _gpus_wanted(job, estimate):
                most = min(most, job.busy)
        return max(most, min(job.held, job.minimum))

    def reason(self, cluster: Cluster, job: Job, units: int, reserved: Mapping[Meter, int]) -> PendingReason | None:
        estimate = quota_costs.estimate(cluster, job, _next_ask(job))
        more = {cap: estimate.cost(cap, units) - estimate.cost(cap, job.held) for cap in quota_costs.held(job)}
        more[Cap.GPUS] = max(more[Cap.GPUS], _gpus_wanted(job, estimate))
        more[Cap.JOBS] = int(not job.allocations)
        return _shortage(cluster, job, more) or (_shortage(cluster, job, job.denied) if job.denied else None)

    def admits(
        self, cluster: Cluster, job: Job, slots: Mapping[str, Collection[int]], claims: Collection[Claim]
    ) -> bool:
        """A cost that is denied is remembered, or the job would reserve nodes that it cannot take."""
        cost = quota_costs.of_slots(cluster, job, slots, claims)
        job.denied = cost if _shortage(cluster, job, cost) else None
        return job.denied is None

    def refusal(self, cluster: Cluster, job: Job, ask: Ask) -> InvalidRequest | None:
        if not cluster.quotas.stated:
            return None
        estimate = quota_costs.estimate(cluster, job, ask)
        for subject, cap, total in caps_on(cluster, ask.spec, ask.user):
            wanted = estimate.cost(_held_as(cap), ask.units)
            if cap is Cap.GPUS:
                wanted = max([wanted, *estimate.gpus_of_attempts()])
            elif cap is Cap.CORE_HOURS:
                wanted = math.ceil(wanted * (ask.spec.runtime or 0))
            if wanted > total or (cap is Cap.CORE_HOURS and not total) or _evades(ask.spec, cap):
                problem = wording.beyond_quota(subject, Shortage(cap, wanted, total, 0, 0))
                return InvalidRequest(problem, field="runtime" if cap is Cap.CORE_HOURS else "resources")
        return None


def subjects_of(spec: JobSpec, user: str) -> tuple[str, ...]:
    return (USER + user, PROJECT + spec.project.lower()) if spec.project else (USER + user,)


def caps_on(cluster: Cluster, spec: JobSpec, user: str) -> Iterator[tuple[str, Cap, int]]:
    """Each cap that applies to such a job: whose it is, of what, and how much."""
    if spec.type is not JobType.ADMIN:
        for subject in subjects_of(spec, user):
            for cap, total in caps_of(cluster.quotas.of(subject)):
                yield subject, cap, total


def caps_of(quota: Quota) -> Iterator[tuple[Cap, int]]:
    """Core-hours are given in core-seconds, and GPUs in parts."""
    for cap in _CAPS:
        if (total := getattr(quota, cap)) not in (None, UNLIMITED):
            yield cap, round(total * _SCALES.get(cap, 1))


def check_membership(cluster: Cluster, spec: JobSpec, user: str) -> None:
    """The members of `project:*` are also those who may name no project, which would be another way round a cap."""
    members = cluster.quotas.of(PROJECT + spec.project.lower()).members
    if members is None or user in members or EACH in members or spec.type is JobType.ADMIN:
        return
    problem = f"{user} is not a member of the project {spec.project}." if spec.project else "It must name a project."
    own = [name.removeprefix(PROJECT) for name, quota in cluster.quotas.stated.items() if user in (quota.members or ())]
    advice = f" {user} is a member of {', '.join(own[:20])}." if own else ""
    raise InvalidRequest(problem + advice, field="project")


def check_move(cluster: Cluster, job: Job, spec: JobSpec, user: str) -> None:
    """A job that holds something takes it along to its new project or account, and its run time may have grown."""
    held, charged = quota_costs.held(job), job.charges
    for subject, cap, total in caps_on(cluster, spec, user) if job.allocations else ():
        wanted, in_use = 0 if (cap, subject) in charged else held[_held_as(cap)], _in_use(cluster, subject, cap)
        if cap is Cap.CORE_HOURS:
            longer = (spec.runtime or 0) - (job.spec.runtime or 0)
            seconds = longer if (_TIMED_CORES, subject) in charged else _seconds_left(cluster, job, spec)
            seconds = seconds if spec.runtime else 1
            wanted = math.ceil(held[Cap.CORES] * seconds) if (spec.runtime and longer) or wanted else 0
        if wanted > max(0, total - in_use):
            raise InvalidRequest(wording.at_quota(subject, Shortage(cap, wanted, total, in_use, 0)))


def _evades(spec: JobSpec, cap: Cap) -> bool:
    """A job that asks for no memory has no limit, so it could use any amount and count for none."""
    return cap is Cap.MEMORY and not (spec.process_memory or spec.node_memory)


def _held_as(cap: Cap) -> Cap:
    return Cap.CORES if cap is Cap.CORE_HOURS else cap


def _next_ask(job: Job) -> Ask:
    upcoming = [job.task(task_id).spec for task_id in job.graph.ready[:LOOK_AHEAD]]
    return Ask(job.spec, job.run_as, job.unit, job.minimum, upcoming)


def _gpus_wanted(job: Job, estimate: quota_costs.Estimate) -> int:
    """The fewest that the job's next attempt would add. Where it has whole nodes, it may have them already."""
    if job.allocations and (job.spec.exclusive or job.unit is Unit.NODE):
        return 0
    return min(estimate.gpus_of_attempts(), default=0)


def _seconds_left(cluster: Cluster, job: Job, spec: JobSpec | None = None) -> float:
    """Of its run time."""
    spent = 0 if job.running_since is None else cluster.now - job.started_at
    return max(1, ((spec or job.spec).runtime or 0) - spent)


def _in_use(cluster: Cluster, subject: str, cap: Cap) -> int:
    """Of core-hours, also what is set aside for the running jobs that have run-time limits."""
    charges = cluster.charges
    if cap is not Cap.CORE_HOURS:
        return charges[cap, subject]
    set_aside = charges[_TIMED_DEADLINES, subject] - charges[_TIMED_CORES, subject] * cluster.wall
    return int(core_hours.used(cluster, subject) + max(0, set_aside))


def _shortage(cluster: Cluster, job: Job, more: Cost) -> PendingReason | None:
    """The first cap that has no room for so much more."""
    for subject, cap, total in caps_on(cluster, job.spec, job.run_as):
        wanted, in_use, until = more[_held_as(cap)], _in_use(cluster, subject, cap), None
        if cap is Cap.CORE_HOURS:
            wanted = math.ceil(wanted * _seconds_left(cluster, job)) if job.spec.runtime else 0
            until = core_hours.period_of(cluster, subject).around(cluster.wall)[1]
        is_used_up = cap is Cap.CORE_HOURS and core_hours.used(cluster, subject) >= total
        if _evades(job.spec, cap) and max(more.values()) > 0:
            return PendingReason(PendingCode.QUOTA, subject, shortages=(Shortage(cap, 0, total, in_use, 0),))
        if is_used_up or wanted > max(0, total - in_use):
            shortage = Shortage(cap, max(0, wanted), total, in_use, 0)
            return PendingReason(PendingCode.QUOTA, subject, until=until, shortages=(shortage,))
    return None

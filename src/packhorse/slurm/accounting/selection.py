"""Which lines `sacct` prints, by its period, its states and its other filters."""

import math
import pwd
import re
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from packhorse.client.calls import Client
from packhorse.model.api.accounts import AccountSearch
from packhorse.model.spec import grammar
from packhorse.slurm import jobs, units
from packhorse.slurm.accounting import entries
from packhorse.slurm.accounting.entries import Entry, JobEntry, Names
from packhorse.slurm.nodes import expand
from packhorse.slurm.options import Arguments, Failure

_LISTED: dict[str, Callable[[JobEntry], tuple[object, ...]]] = {
    "partition": lambda job: job.job.partitions,
    "qos": lambda job: (job.spec.template,),
    "reason": lambda job: (job.reason,),
    "wckeys": lambda job: (job.spec.custom_properties.get("wckey"),),
    "constraints": lambda job: tuple(re.split("[&|]", job.spec.constraint)),
    "gid": lambda job: job.group or (),
}
"""The options that list names, one of which must be among a job's."""


class Selection:
    def __init__(self, arguments: Arguments) -> None:
        values = self._values = arguments.values
        self.names = Names(entries.parse_names(values.get("jobs", "")))
        self._by_id = bool(self.names.ids)
        self._states = _states(values["state"]) if "state" in values else None
        self._since, self._until = self._period()
        self._tests = list(self._other_tests())

    def jobs(self, client: Client, *, steps: bool) -> Iterator[JobEntry]:
        values = self._values
        users = () if "allusers" in values else tuple(map(_user, grammar.NAMES.parse(values.get("uid", ""))))
        search = AccountSearch(
            ids=self.names.ids,
            since=max(0, min(self._since, 2**53)),
            until=max(0, self._until) if self._until < math.inf else None,
            users=users,
            mine=not (users or self._by_id or "allusers" in values),
            names=grammar.NAMES.parse(values.get("name", "")),
            projects=grammar.NAMES.parse(values.get("accounts", "")),
        )
        found = entries.of_jobs(
            entries.fetch(client, search, steps=steps), client, self.names, fold="array" not in values
        )
        shown = slice(None) if "duplicates" in values else slice(-1, None)
        return (entry for lives in found for entry in [*filter(self._admits, lives)][shown])

    def lines(self, job: JobEntry) -> list[Entry]:
        """Where only steps of a job are named, its own line is left out."""
        steps = self.names.steps_of(job.job.info)
        lines: list[Entry] = [job] if None in steps or "allocations" in self._values else []
        if "allocations" not in self._values:
            lines += (each for each in job.steps if None in steps or each.step.id in steps)
        if "truncate" in self._values:
            for line in lines:
                self._truncate(line)
        return lines

    def _period(self) -> tuple[float, float]:
        """The present is infinity, so that it does not matter whether this clock agrees with the head's."""
        start, end = (_time(self._values[name]) if name in self._values else None for name in ("starttime", "endtime"))
        if start is None:
            since = 0 if self._by_id else math.inf if self._states is not None else _time("today")
        else:
            since = start
        if end is None:
            end = start if start is not None and self._states is not None else math.inf
        if since > end and start is not None:
            raise Failure("Start time requested is after end time.")
        return since, end + 1  # The last second belongs to it.

    def _admits(self, job: JobEntry) -> bool:
        if self._states is not None:
            return any(self._was(job, state) for state in self._states) and all(test(job) for test in self._tests)
        queued = job.submit or job.job.info.create_time if self._by_id else job.eligible
        is_due = self._by_id or (queued and (job.reason != "BeginTime" or queued.timestamp() <= time.time()))
        return bool(is_due) and self._overlaps(queued, job.end) and all(test(job) for test in self._tests)

    def _was(self, job: JobEntry, state: str) -> bool:
        if state == "PENDING":
            return self._overlaps(job.submit if self._by_id else job.eligible, job.start or job.end)
        if state == "RUNNING":
            return self._overlaps(job.start, job.end)
        return job.state == state and self._overlaps(job.end or job.start, job.end)

    def _overlaps(self, start: datetime | None, end: datetime | None) -> bool:
        return start is not None and start.timestamp() < self._until and (end is None or end.timestamp() >= self._since)

    def _truncate(self, line: Entry) -> None:
        whole = entries.elapsed(line)
        if line.start and line.start.timestamp() < self._since:
            line.start = datetime.fromtimestamp(min(self._since, time.time()), UTC)
        if line.start and self._until < (line.end.timestamp() if line.end else time.time()):
            line.end = datetime.fromtimestamp(self._until - 1, UTC)
        if whole:
            line.core_seconds = line.core_seconds * entries.elapsed(line) / whole

    def _other_tests(self) -> Iterator[Callable[[JobEntry], bool]]:
        values = self._values
        for option in _LISTED.keys() & values.keys():
            yield _one_of(set(grammar.NAMES.parse(values[option].lower())), _LISTED[option])
        if "nodelist" in values:
            nodes = set(expand(values["nodelist"].lower()))
            yield lambda job: not nodes.isdisjoint(job.nodes)
        if "ncpus" in values:
            cores = _counts(values["ncpus"])
            yield lambda job: job.cores in cores
        if "nnodes" in values:
            counts = _counts(values["nnodes"])
            yield lambda job: job.node_count in counts
        if limits := [_limit(values[name]) for name in ("timelimit-min", "timelimit-max") if name in values]:
            least = limits[0] if "timelimit-min" in values else 0
            yield lambda job: least <= (job.spec.runtime or math.inf) <= limits[-1]


def _one_of(names: set[str], own: Callable[[JobEntry], tuple[object, ...]]) -> Callable[[JobEntry], bool]:
    return lambda job: any(str(each).lower() in names for each in own(job))


def _states(text: str) -> frozenset[str]:
    requeued = {"REQUEUED"} if {"RQ", "REQUEUED"}.intersection(grammar.NAMES.parse(text.upper())) else set()
    return jobs.parse_states(text) | requeued


def _user(user: str) -> str:
    try:
        return pwd.getpwuid(int(user)).pw_name if user.isdecimal() else user
    except (KeyError, OverflowError):
        raise Failure(f"Invalid user id: {user}") from None


def _counts(text: str) -> range:
    try:
        ends = [units.parse_count(each) for each in text.split("-", 1)]
    except ValueError:
        raise Failure(f"Invalid count or range: {text}") from None
    return range(ends[0], ends[-1] + 1)


def _limit(text: str) -> float:
    try:
        return units.parse_limit(text) or math.inf
    except ValueError:
        raise Failure(f"Invalid time limit: {text}") from None


def _time(text: str) -> float:
    """Unlike in `--begin`, a time of day alone is today's, and a date without a year is in this one."""
    spelled = text.strip().lower()
    if spelled == "now":
        return math.inf
    if date := re.fullmatch(r"(\d\d)[./]?(\d\d)(?:[./]?(\d\d))?(-\d\d?:.*)?", spelled):
        spelled = f"{date[1]}/{date[2]}/{date[3] or time.strftime('%y')}{date[4] or ''}"
    elif re.fullmatch(r"\d\d?:[\d:]+ ?([ap]m)?|midnight|elevenses|noon|fika|teatime", spelled):
        spelled = f"today {spelled}"
    try:
        return int(units.parse_moment(spelled).timestamp())
    except ValueError:
        raise Failure(f"Invalid time specification (pos=0): {text}", bare=True) from None

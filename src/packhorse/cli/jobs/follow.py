"""Watches a job to its end, and copies its tasks' output as it comes."""

import os
import stat
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import cached_property

from msgspec import Struct

from packhorse.cli.display import Screen, printable, screen
from packhorse.client.calls import Client
from packhorse.model import api
from packhorse.model.api import JobInfo, Result
from packhorse.model.errors import NotFound, OutputMissing
from packhorse.model.protocol.excerpts import EXCERPT_BYTES
from packhorse.model.ranges import RangeSet
from packhorse.model.spec import grid
from packhorse.model.spec.states import JobState, TaskState
from packhorse.model.text import plural

_QUICKEST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.15, 0.5
_LONGEST_HELD_LINE = 2**20

_Key = tuple[int, int]
"""The ids of a task and of its sub-task."""


class _Copy(Struct):
    """What has been written of one attempt."""

    attempt: str | None
    stdout: int = 0
    stderr: int = 0
    begins_at: int = 0
    """The size of standard output before the first byte, if that is a file."""
    added: int = 0
    """The bytes of standard output that are ours, and not the run's."""
    tag: bytes = b""
    mid_line: set[bool] = set()
    """The streams, by whether they are standard error, whose last line has had its tag and no end."""


class Output:
    """Writes each run's output once: whole when the run ends, or as it grows while few enough runs are live.

    Off a terminal, standard output is data. It must be exactly what the last attempts printed, or `check` fails.
    With a `live_limit` of 1, each run's part of it is also in one piece.
    """

    def __init__(
        self,
        client: Client,
        job_id: int,
        *,
        live_limit: int,
        only: tuple[int, ...] = (),
        chosen: Mapping[int, RangeSet] | None = None,
        tagged: bool = False,
    ) -> None:
        """`chosen` has the ids of the sub-tasks to write, by task."""
        self._chosen, self._tagged = chosen, tagged
        self._client, self._job_id, self._live_limit = client, job_id, live_limit
        self._only = only
        """A task id, and perhaps a sub-task id."""
        self._after = 0
        self._open: dict[_Key, _Copy] = {}
        """The runs that have been written in part."""
        self._failed: dict[_Key, _Copy] = {}
        self._finished: defaultdict[int, RangeSet] = defaultdict(RangeSet)
        """The runs that are in standard output in full, and may yet be requeued."""
        self._ahead: set[str | None] = set()
        """The attempts that have been written in full before their turn in the results."""
        self.screen = Screen()
        self._faults = 0
        self._following = self.has_written = False

    @cached_property
    def _is_data(self) -> bool:
        return not stat.S_ISCHR(os.fstat(sys.stdout.fileno()).st_mode)

    @property
    def _in_one_piece(self) -> bool:
        return self._live_limit == 1 and self._is_data

    def skip_past(self) -> None:
        """Leave out the runs that have ended, unless the output goes to a new file, which should have them all."""
        if _file_size() != 0:
            for result in self._client.results(self._job_id, api.ResultFilter(with_output=True)):
                self._after = result.sequence

    def copy(self, job: JobInfo, *, once: bool = False) -> None:
        """Write what is new. With `once` there will be no next round, so nothing is put off."""
        if not (job.state.ended or once):
            self._follow()
        few = once or self._only or self._chosen or job.counts.running <= self._live_limit
        live = self._live_runs() if not job.state.ended and (few or self._open) else {}
        self._settle(live)
        if self._in_one_piece and (begun := [key for key, copy in self._open.items() if copy.stdout]):
            if begun[0] in live:
                self._copy_live(job, live[begun[0]], whole_lines=False)
            return
        # A run that prints nothing matters only if it replaces one that did.
        wanted = api.ResultFilter(after=self._after, with_output=not any(self._finished.values()))
        for result in self._client.results(self._job_id, wanted):
            self._after = result.sequence
            if result.attempt in self._ahead:
                self._ahead.remove(result.attempt)
            elif self._is_wanted(result):
                live.pop(_key(result), None)
                self._copy_ended(result)
        if once or len(live) <= self._live_limit:
            # Half a line is written only if no other run, live or still to come, can break into it.
            alone = once or self._in_one_piece or len(self._only) == 2 or job.counts.total - job.counts.ended <= 1
            for run in live.values():
                self._copy_live(job, run, whole_lines=not (alone and len(live) == 1), once=once)
        if job.state is JobState.FINISHED:  # A failed run may have been requeued, and then have printed nothing.
            for key, copy in list(self._failed.items()):
                self._retract_if_replaced(key, copy)

    def check(self) -> None:
        if self._faults:
            raise OutputMissing(f"The output of job {self._job_id} is not right in {plural(self._faults, 'place')}.")

    def _follow(self) -> None:
        if not self._following:
            self._following = True
            self._client.follow_output(self._job_id)

    def _live_runs(self) -> dict[_Key, Result]:
        return {_key(run): run for run in self._client.running(self._job_id) if self._is_wanted(run)}

    def _is_wanted(self, run: Result) -> bool:
        if self._chosen is not None and run.subtask_id not in self._chosen.get(run.task_id, ()):
            return False
        return _key(run)[: len(self._only)] == self._only

    def _settle(self, live: dict[_Key, Result]) -> None:
        """Deal with the runs that were written in part, and no longer run."""
        for key, copy in list(self._open.items()):
            if key in live and live[key].attempt == copy.attempt:
                continue
            if not (copy.stdout or copy.stderr):
                del self._open[key]
            elif (run := self._retract_if_replaced(key, copy)) and run.sequence:
                self._ahead.add(run.attempt)
                self._copy_ended(run)

    def _retract_if_replaced(self, key: _Key, copy: _Copy) -> Result | None:
        """Returns the run if what was written of it still stands."""
        with suppress(NotFound):  # Its task may have been changed.
            run = self._client.subtask(self._job_id, *key)
            awaits_retry = run.sequence and not run.state.ended
            if run.attempt == copy.attempt and not awaits_retry:
                return run
        self._retract(key)
        return None

    def _retract(self, key: _Key) -> None:
        """Take an earlier attempt's output out of the data, or say that it is still there."""
        copy = self._open.pop(key, None) or self._failed.pop(key, None)
        if not self._is_data:
            return
        if copy is None:
            if key[1] in self._finished[key[0]]:
                self._finished[key[0]].discard(key[1])
                self._fault(f"{self._name(key)} was started again after its output had been written.")
        elif copy.stdout and not _cut_file(copy.begins_at, copy.stdout + copy.added):
            self._fault(
                f"{self._name(key)} was started again after {plural(copy.stdout, 'byte')} of its output had been "
                f"written. `packhorse logs {self._job_id}` gives only the last attempt's."
            )

    def _begin(self, run: Result) -> _Copy:
        key = _key(run)
        if key not in self._open or self._open[key].attempt != run.attempt:
            self._retract(key)
            self._open[key] = _Copy(run.attempt, tag=_tag(run) if self._tagged else b"")
        return self._open[key]

    def _copy_ended(self, run: Result) -> None:
        key, copy = _key(run), self._begin(run)
        del self._open[key]
        if max(run.output_size, run.error_output_size) > 2 * EXCERPT_BYTES:
            self._follow()
        if run.retries and (run.output_size or run.error_output_size):
            self._say(f"{self._name(key)} ran {run.retries + 1} times. Only the last run's output is kept.")
        if copy.stdout > run.output_size and not run.is_lost:
            self._fault(f"Run {self._name(key)} lacks any output after byte {copy.stdout:,}: it was lost.")
        for stderr in (False, True):
            query = api.OutputQuery(stderr=stderr, offset=copy.stderr if stderr else copy.stdout)
            try:
                for chunk in self._client.output(self._job_id, run, query):
                    self._write(copy, stderr, chunk)
            except OutputMissing as error:
                self._fault(str(error))
                if run.is_lost:  # The same holds for its other stream.
                    break
        for stderr in copy.mid_line:  # The next run's tag must begin a line.
            copy.added += not stderr
            self.screen.write(sys.stderr.buffer if stderr else sys.stdout.buffer, b"\n")
        if copy.stdout and run.state is TaskState.FINISHED:
            self._finished[run.task_id].add(run.subtask_id)
        elif copy.stdout:
            self._failed[key] = copy

    def _copy_live(self, job: JobInfo, run: Result, *, whole_lines: bool, once: bool = False) -> None:
        copy = self._begin(run)
        may_be_retried = self._in_one_piece and run.retries < job.spec.retries
        for stderr in (False, True):
            if may_be_retried and not stderr:
                continue
            query, held = api.OutputQuery(stderr=stderr, offset=copy.stderr if stderr else copy.stdout), b""
            try:
                for chunk in self._client.output(self._job_id, run, query):
                    held += chunk
                    ready = held.rfind(b"\n") + 1 if whole_lines else len(held)
                    self._write(copy, stderr, held[:ready])
                    if len(held := held[ready:]) > _LONGEST_HELD_LINE:  # The rest comes when the run has ended.
                        break
            except OutputMissing as error:
                if once:  # Otherwise a later round gets it, or learns what has become of the run.
                    self._fault(str(error))

    def _write(self, copy: _Copy, stderr: bool, data: bytes) -> None:
        if not data:
            return
        if stderr:
            copy.stderr += len(data)
        else:
            if not copy.stdout:
                copy.begins_at = _file_size() or 0
            copy.stdout += len(data)
        if copy.tag:
            data = _with_tags(copy, stderr, data)
        self.screen.write(sys.stderr.buffer if stderr else sys.stdout.buffer, data)
        self.has_written = True

    def _fault(self, message: str) -> None:
        self._faults += 1
        self._say(message)

    def _say(self, message: str) -> None:
        self.screen.write(sys.stderr.buffer, f"packhorse: {message}\n".encode())

    def _name(self, key: _Key) -> str:
        return f"{self._job_id}.{key[0]}.{key[1]}"


def _key(run: Result) -> _Key:
    return run.task_id, run.subtask_id


def _tag(run: Result) -> bytes:
    label = grid.describe(run.parameters) if run.parameters else str(run.index) if run.input is None else run.input
    return os.fsencode(printable(label)) + b"\t"


def _with_tags(copy: _Copy, stderr: bool, data: bytes) -> bytes:
    first = b"" if stderr in copy.mid_line else copy.tag
    tagged = first + data[:-1].replace(b"\n", b"\n" + copy.tag) + data[-1:]
    copy.mid_line = copy.mid_line - {stderr} if data.endswith(b"\n") else copy.mid_line | {stderr}
    copy.added += 0 if stderr else len(tagged) - len(data)
    return tagged


def _file_size() -> int | None:
    """The size of standard output, if it is a file."""
    status = os.fstat(sys.stdout.fileno())
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def _cut_file(position: int, count: int) -> bool:
    """Take back `count` bytes of standard output, if it is a file to which nothing else has been added since."""
    if _file_size() != position + count:
        return False
    try:
        sys.stdout.buffer.truncate(position)
    except OSError:
        return False
    sys.stdout.buffer.seek(position)
    return True


def watch(
    client: Client,
    job_id: int,
    output: Output | None = None,
    *,
    timeout: float | None = None,
    each_round: Callable[[], None] = lambda: None,
) -> JobInfo:
    """The job once it has ended, or as it stands when the time is up.

    Raises OutputMissing if the job is Finished and its output is not right. Any other job has a failure to explain.
    """
    if output is None and not sys.stderr.isatty():
        return client.wait(job_id, timeout)
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    pause = _QUICKEST_POLL_SECONDS
    with closing(screen()) as shown:
        if output:
            output.screen = shown
        while True:
            each_round()
            job = client.job(job_id, max(0, min(pause, deadline - time.monotonic())))
            if output:
                output.copy(job)
                if job.state is JobState.FINISHED:
                    output.check()
            shown.update(job)
            if job.state.ended or time.monotonic() >= deadline:
                return job
            pause = min(pause * 1.1, _SLOWEST_POLL_SECONDS)

"""Keeps attempts that name one output file from erasing each other's output.

They are the sub-tasks of a sweep, tasks of one job that wait for the same others, or the elements of an array. The
first to start empties the file and the rest add to it. Those may be on other nodes, so they wait until it has begun.
"""

from collections.abc import Hashable, Iterator
from itertools import islice

from packhorse.model.spec import output_files
from packhorse.model.spec.output_files import Sharing
from packhorse.model.spec.states import TaskType
from packhorse.model.spec.syntaxes import syntax_of
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.state import Job, Lease, SharedFile, SharedFiles, Task

_Files = dict[Hashable, SharedFile]
_UNSHARED = Sharing.ALONE, Sharing.ALONE


def awaited(cluster: Cluster, lease: Lease) -> Lease | None:
    """The lease that must begin before this one is sent. If there is none, this one may become such a lease."""
    spec = lease.task.spec
    if spec.append or not (spec.stdout or spec.stderr):
        return None
    files = [file for file in _files(lease.job, lease.task) if file]
    for file in files:
        if (first := _first(cluster, file)) and not first.task.confirmed:
            return first
    for file in files:
        if not _first(cluster, file) and not _has_output(file) and not any(_sent(file)):
            file.first, lease.task.confirmed = lease, False
    return None


def sharing(cluster: Cluster, lease: Lease) -> tuple[Sharing, Sharing]:
    """How the lease opens its files for standard output and standard error."""
    spec = lease.task.spec
    if not (spec.stdout or spec.stderr):
        return _UNSHARED

    def role(file: SharedFile | None) -> Sharing:
        if file is None:
            return Sharing.ALONE
        return Sharing.FIRST if not spec.append and _first(cluster, file) is lease else Sharing.LATER

    stdout, stderr = _files(lease.job, lease.task)
    return role(stdout), role(stderr)


def recall(job: Job) -> None:
    """After a restart, tell an element's array what it has begun to write, as it may end before another starts."""
    for task in job.tasks:
        if job.array and (task.leases or task.start_time is not None):
            list(_files(job, task))


def leave(job: Job) -> None:
    """For an element that has ended. Its array's files remember only whether it wrote to them."""
    assert job.array
    for file in job.array.files.values():
        for task in job.tasks:
            if file.writers.pop((job.id, task.id), None) and _has_written(task):
                file.has_other_output = True


def _files(job: Job, task: Task) -> Iterator[SharedFile | None]:
    """For each of the two streams, its file if other attempts write that too."""
    spec = task.spec
    for path in (spec.stdout, spec.stderr):
        in_array = job.element and job.element.count > 1 and not syntax_of(spec).differs_by_element(path)
        repeats = spec.type is not TaskType.BASIC
        if not (in_array or repeats or len(job.tasks) > 1) or not _may_be_shared(task, path):
            yield None
            continue
        if job.array and in_array:
            file = _enter(job.array.files, task, path)
            file.has_other_output |= job.array.follows_output
        else:
            file = _enter(_of_job(job), task, path)  # The task may have been changed since.
        yield file if in_array or repeats or len(file.writers) > 1 else None


def _of_job(job: Job) -> _Files:
    known = job.shared_files = job.shared_files or SharedFiles()
    _enter_all(known.of_job, job.tasks[known.tasks_entered :])
    known.tasks_entered = len(job.tasks)
    return known.of_job


def _enter_all(known: _Files, tasks: list[Task]) -> None:
    for task in tasks:
        for path in {task.spec.stdout, task.spec.stderr}:
            if _may_be_shared(task, path):
                _enter(known, task, path)


def _enter(known: _Files, task: Task, path: str) -> SharedFile:
    spec = task.spec
    own = task.id if syntax_of(spec).differs_by_task(path) else 0
    file = known.setdefault((spec.workdir, path, frozenset(spec.depends_on), own), SharedFile())
    file.writers[task.job_id, task.id] = task
    return file


def _may_be_shared(task: Task, path: str) -> bool:
    varies = task.spec.type is not TaskType.BASIC and syntax_of(task.spec).differs_by_subtask(path)
    return output_files.is_file(path) and not varies


def _first(cluster: Cluster, file: SharedFile) -> Lease | None:
    """The lease that empties the file, for as long as it is out."""
    if file.first and file.first.id not in cluster.leases:
        file.first = None
    if not file.first and not _has_output(file) and len(sent := list(islice(_sent(file), 2))) == 1:
        file.first = sent[0]  # The head has been restarted since it was sent.
    return file.first


def _has_output(file: SharedFile) -> bool:
    return file.has_other_output or any(map(_has_written, file.writers.values()))


def _has_written(task: Task) -> bool:
    began = task.start_time is not None  # A user can finish what never ran.
    return began and bool(task.finished or task.failed or task.ledger.interrupted)


def _sent(file: SharedFile) -> Iterator[Lease]:
    return (lease for task in file.writers.values() for lease in task.leases.values() if lease.sent)

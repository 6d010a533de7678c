"""Keeps a node on which work fails, and is therefore always free, from eating a job.

A retry goes to another node if the job may use one. And a node that keeps failing a sweep while others do not is
excluded for that job, for longer each time. None of this is stored: after a restart the evidence builds up again.
"""

from itertools import islice

from packhorse.model.protocol.messages import AttemptResult, Outcome
from packhorse.model.reasons import EndCause
from packhorse.model.records import SubtaskRecord
from packhorse.model.spec.grammar import show_number
from packhorse.model.spec.states import TaskState, TaskType
from packhorse.scheduler.cluster import Alarm, Cluster
from packhorse.scheduler.state import Job, Task

FAILURES_TO_EXCLUDE = 3
FIRST_EXCLUSION_SECONDS, LONGEST_EXCLUSION_SECONDS = 1, 3600


def count(task: Task, node: str, result: AttemptResult, record: SubtaskRecord) -> None:
    has_grown = record.end_cause is EndCause.OUT_OF_MEMORY and record.state is TaskState.QUEUED
    if record.state is TaskState.FINISHED:
        task.last_success_on = node
        if node in task.failure_streaks:
            del task.failure_streaks[node]
            task.exclusions.pop(node, None)
    elif result.outcome is not Outcome.STOPPED and not has_grown:
        task.failure_streaks, task.exclusions = task.failure_streaks or {}, task.exclusions or {}
        task.failure_streaks[node] = task.failure_streaks.get(node, 0) + 1


def is_on_trial(task: Task, node: str) -> bool:
    """Whether the node should get sub-tasks only one by one. Where all fail, there is nothing to learn."""
    return node in task.failure_streaks and _has_sound_rival(task)


def review(cluster: Cluster, job: Job, task: Task, node: str) -> None:
    streak = task.failure_streaks.get(node, 0)
    if streak < FAILURES_TO_EXCLUDE or task.spec.type is not TaskType.SWEEP or node in job.excluded_nodes:
        return
    if task.has_work and _has_sound_rival(task):
        times = task.exclusions[node] = task.exclusions.get(node, 0) + 1
        seconds = min(FIRST_EXCLUSION_SECONDS * 4 ** min(times - 1, 10), LONGEST_EXCLUSION_SECONDS)
        job.excluded_nodes = {**job.excluded_nodes, node: cluster.now + seconds}
        cluster.note(job, f"Avoiding {node} for {show_number(seconds)} s: {streak} runs in a row failed there only")
        pardon(cluster, job)


def pardon(cluster: Cluster, job: Job) -> None:
    """Readmit the nodes whose time is up, and wake for the next."""
    job.excluded_nodes = {name: until for name, until in job.excluded_nodes.items() if until > cluster.now}
    if job.excluded_nodes:
        cluster.timers.set((Alarm.EXCLUSION, job.id), min(job.excluded_nodes.values()))
    cluster.touch(job)


def failed_on(task: Task) -> str:
    """The node on which the task's next sub-task last failed, if it has."""
    retry = task.ledger.retries and task.ledger.retries.get(task.ledger.pending.first())
    return retry.node if retry else ""


def has_fresh(task: Task) -> bool:
    return len(task.ledger.pending) > len(task.ledger.retries)


def take_fresh(task: Task, node: str, size: int) -> list[int]:
    """Take pending sub-tasks, passing over those that last failed on `node`."""
    pending, retries = task.ledger.pending, task.ledger.retries
    fresh = (number for number in pending if number not in retries or retries[number].node != node)
    numbers = list(islice(fresh, size))
    for number in numbers:
        pending.discard(number)
    return numbers


def _has_sound_rival(task: Task) -> bool:
    """Whether the task runs, or has just succeeded, on a node where its last attempt did not fail."""
    rivals = (lease.node for lease in task.leases.values())
    return any(node and node not in task.failure_streaks for node in (task.last_success_on, *islice(rivals, 256)))

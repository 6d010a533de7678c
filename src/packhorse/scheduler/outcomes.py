"""Judges a result: did the sub-task finish, fail, or earn another attempt?"""

import signal

from packhorse.model.grammar import exit_code_spans
from packhorse.model.messages import Outcome, Result, Retry
from packhorse.model.records import SubtaskRecord, Verdict
from packhorse.model.states import Syntax, TaskState
from packhorse.scheduler.state import Cluster, Lease

_FIRST_ATTEMPT = Retry()
_SIGNAL_NAMES = {128 + member.value: member.name for member in signal.Signals}


def judge(cluster: Cluster, lease: Lease, result: Result, nodes: str) -> SubtaskRecord:
    task = lease.task
    earlier = task.ledger.retries.get(result.number, _FIRST_ATTEMPT)
    record = SubtaskRecord(
        task.job_id,
        task.id,
        result.number,
        TaskState.FINISHED,
        "",
        result.exit_code,
        lease.id,
        nodes,
        result.start_time or lease.start_time,
        result.seconds,
        result.user_seconds,
        result.kernel_seconds,
        result.peak_memory_kb,
        failures=earlier.failures,
        faults=earlier.faults,
        requeues=earlier.requeues,
    )
    if result.stdout:
        record.stdout, record.stdout_size = result.stdout.excerpt, result.stdout.size
    if result.stderr:
        record.stderr, record.stderr_size = result.stderr.excerpt, result.stderr.size

    if result.outcome is Outcome.EXITED:
        _judge_exit(cluster, lease, result, record)
    elif result.outcome in (Outcome.STOPPED, Outcome.LOST):
        fault = Verdict(TaskState.QUEUED, f"On {lease.node}: {result.message}", faults=1)
        _apply(cluster, lease, lease.verdict_on(result.number) or fault, record)
    else:
        record.state, record.error_message = TaskState.FAILED, f"On {lease.node}: {result.message}"
    if result.exit_code and record.state.ended and result.outcome in (Outcome.EXITED, Outcome.NOT_STARTED):
        _keep_status(cluster, lease, result.wait_status)
    return record


def _keep_status(cluster: Cluster, lease: Lease, status: int) -> None:
    job, spec = lease.job, lease.task.spec
    if status > job.exit_status and not spec.type.per_node:
        job.exit_status = status
        if spec.syntax is not Syntax.SLURM:  # What HPC Pack calls a task, Slurm would call a step.
            job.step_status = max(job.step_status, status)
        cluster.save_job(job)


def _judge_exit(cluster: Cluster, lease: Lease, result: Result, record: SubtaskRecord) -> None:
    job, task, code = lease.job, lease.task, result.exit_code or 0
    valid = task.spec.valid_exit_codes or job.spec.valid_exit_codes
    if any(low <= code <= high for low, high in exit_code_spans(valid)) if valid else code == 0:
        return
    if lease.node in cluster.windows_nodes:  # Its crashes are known by their codes in hexadecimal.
        cause = f" (0x{code % 2**32:08X})" if code < -1 else ""
    else:
        cause = f" ({_SIGNAL_NAMES[code]})" if code in _SIGNAL_NAMES else ""
    record.error_message = f"Exit code {code}{cause} on {lease.node}. {result.message}".strip()
    if task.spec.is_rerunnable and task.fate is TaskState.QUEUED and record.failures < job.spec.retries:
        record.state = TaskState.QUEUED
        record.failures += 1
    else:
        record.state = TaskState.FAILED


def _apply(cluster: Cluster, lease: Lease, verdict: Verdict, record: SubtaskRecord) -> None:
    record.state, record.error_message = verdict.state, verdict.message
    if verdict.state is not TaskState.QUEUED:
        return
    spec = lease.task.spec
    if spec.type.per_resource:  # A new instance takes its place.
        record.state = TaskState.CANCELED
    elif not spec.is_rerunnable:
        _refuse_retry(record, "The task is not rerunnable.")
    elif verdict.faults and lease.job.spec.fail_on_task_failure:
        _refuse_retry(record, "A job with FailOnTaskFailure is not retried.")
    elif verdict.faults and record.faults >= cluster.settings.task_retry_count:
        _refuse_retry(record, "TaskRetryCount is used up.")
    else:
        record.faults += verdict.faults
        record.requeues += verdict.requeues


def _refuse_retry(record: SubtaskRecord, reason: str) -> None:
    record.state = TaskState.FAILED
    record.error_message += f" {reason}"

"""The `job` commands that do what a form would."""

import shlex
from collections.abc import Iterable, Sequence

from packhorse.hpcpack.specs import JOB_FLAGS, TASK_FLAGS
from packhorse.web.fields import Typed

_LAST_JOB = "'!!'"


def for_new(job: Typed, tasks: Sequence[Typed], file_name: str | None, *, submit: bool) -> str:
    flags = _words([("jobfile", file_name)] if file_name else []) + _words(job.flags)
    if "fail_dependent_tasks" not in job.values:
        flags.append("/faildependenttasks:true")  # The console's default is not that of `job`.
    # `job submit` gives a flag that both have to the job and to its task.
    shared = any(flag in JOB_FLAGS and flag in TASK_FLAGS for each in (job, *tasks) for flag, _ in each.flags)
    if submit and len(tasks) <= 1 and not (tasks and shared):
        return " ".join(["job submit", *flags, *map(_task_text, tasks)])
    lines = [" ".join(["job new", *flags]), *(f"job add {_LAST_JOB} {_task_text(task)}" for task in tasks)]
    return "\n".join([*lines, f"job submit /id:{_LAST_JOB}"] if submit else lines)


def for_change(job_id: int, job: Typed, changed: Iterable[int], added: Sequence[Typed], *, submit: bool) -> str:
    flags = _words(job.flags)
    if "excluded_nodes" in job.values:
        names = ",".join(job.values["excluded_nodes"])
        flags += ["/clearexcludednodes", *_words([("addexcludednodes", names)] if names else [])]
    lines = [" ".join([f"job modify {job_id}", *flags])] if flags else []
    lines += [f"# Task {job_id}.{task_id} changes too, for which `job` has no command." for task_id in changed]
    lines += [f"job add {job_id} {_task_text(task)}" for task in added]
    if submit:
        lines.append(f"job submit /id:{job_id}")
    return "\n".join(lines) or "# Nothing has been changed yet."


def _task_text(task: Typed) -> str:
    command = task.values.get("command", "")
    end_of_flags = ["--"] if command.startswith(("/", "-")) else []
    return " ".join([*_words(task.flags), *end_of_flags, shlex.quote(command) if command else "…"])


def _words(flags: Iterable[tuple[str, str]]) -> list[str]:
    return [f"/{flag}:{shlex.quote(text)}" for flag, text in flags]

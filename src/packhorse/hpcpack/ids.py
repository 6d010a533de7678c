"""Job and task ids as they are typed, including `!!` for the job that was last created or used."""

import os
import re

from packhorse.hpcpack import last_job
from packhorse.model.errors import InvalidRequest

_LAST = "!!"


def job_id(text: str) -> int:
    parts = _parts(text)
    if len(parts) != 1:
        raise InvalidRequest(f"{text!r} is not a job id. Expected a number above 0, or !!.")
    remember(parts[0])
    return parts[0]


def task_id(text: str) -> tuple[int, int, int | None]:
    parts = _parts(text)
    if len(parts) not in (2, 3):
        raise InvalidRequest(f"{text!r} is not a task id. Expected job.task or job.task.subtask, each above 0.")
    return parts[0], parts[1], parts[2] if len(parts) == 3 else None


def remember(job: int) -> None:
    if _enabled():
        last_job.remember(job)


def _parts(text: str) -> list[int]:
    text = text.strip().removesuffix(".")  # Scripts often keep the full stop that `job submit` prints.
    if text.startswith(_LAST):
        text = _recall() + text.removeprefix(_LAST)
    parts = text.split(".")
    return list(map(int, parts)) if all(re.fullmatch("(?!0+$)[0-9]{1,15}", part) for part in parts) else []


def _recall() -> str:
    if not _enabled():
        raise InvalidRequest("!! is switched off by CCP_NO_JOB_ID.")
    if (job := last_job.recall()) is None:
        raise InvalidRequest("!! stands for the last job that was created or used, and there is none yet.")
    return job


def _enabled() -> bool:
    return os.environ.get("CCP_NO_JOB_ID", "").lower() != "true"

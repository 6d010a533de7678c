"""Many jobs in one request."""

from typing import Annotated

from msgspec import Meta

from packhorse.model.api.common import Request, Wait
from packhorse.model.api.jobs import NewJob
from packhorse.model.spec.values import Id

MAX_BATCH_JOBS = 1000
MAX_BATCH_TASKS = 2000


class NewJobs(Request, kw_only=True):
    """Jobs to create together, with at most 2,000 tasks in all. None may be an array.

    If one is refused or would fail validation, none is created. A submission filter sees each job afterwards.
    """

    jobs: Annotated[list[NewJob], Meta(min_length=1, max_length=MAX_BATCH_JOBS)]


class AwaitedJobs(Wait, kw_only=True):
    """`wait` holds the reply until all of these jobs have ended, for at most that many seconds."""

    ids: Annotated[list[Id], Meta(max_length=MAX_BATCH_JOBS)]

"""The classes of the public Python API for service sessions."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future
from multiprocessing.context import BaseContext
from queue import SimpleQueue
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar, cast

from msgspec.structs import replace

from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.specs import JobSpec
from packhorse.model.spec.values import Resources
from packhorse.soa import opening, pickling
from packhorse.soa.executor import functions
from packhorse.soa.link import Shared
from packhorse.soa.messages import Kind

Request = TypeVar("Request")
Value = TypeVar("Value")
Parameters = ParamSpec("Parameters")


class Session:
    """Calls a registered service, on hosts that are the sub-tasks of a job of its own. Threads may share it.

    `job` gives that job's properties, and `scheduler` and `token` are as for `Cluster`. It does not wait for a host.
    """

    def __init__(
        self, service: str, *, job: JobSpec | None = None, scheduler: str | None = None, token: str | None = None
    ) -> None:
        if not isinstance(service, str):
            raise InvalidRequest(f"Expected a service's name, not a {type(service).__name__}. Try an Executor.")
        self._link = opening.open_service(service, _checked(job), scheduler, token)
        self.job_id = self._link.job_id
        weakref.finalize(self, self._link.close).atexit = False

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Call the service with these arguments. It blocks while MessageThrottleStartThreshold calls are waiting."""
        self._link.wait_for_room()
        return self._link.submit(_dump_request, args, kwargs)

    def as_completed(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Future[Any]]]:
        """Call the service with each request, and yield it with its finished future as the reply arrives.

        It reads only so far ahead, so `requests` may be endless. Leaving early cancels what has not been sent.
        """
        pending: dict[Future[Any], Request] = {}
        done: SimpleQueue[Future[Any]] = SimpleQueue()
        try:
            for request in requests:
                pending[future := self._link.submit(_dump_request, (request,), {})] = request
                future.add_done_callback(done.put)
                while pending and (self._link.is_full or not done.empty()):
                    yield pending.pop(future := done.get()), future
            while pending:
                yield pending.pop(future := done.get()), future
        finally:
            for future in reversed(pending):
                future.cancel()

    def close(self, *, abandon: bool = False) -> None:
        """Wait for the replies, or `abandon` the calls that have none, and return when the job has ended."""
        self._link.close(abandon=abandon)
        self._link.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close(abandon=error is not None)


class Executor(futures.Executor):
    """Runs Python functions on the cluster, on up to `max_workers` hosts that come and go with the backlog.

    It takes `ProcessPoolExecutor`'s arguments. The hosts run `python`, by default this one, and the rest is as for
    `Session`.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: BaseContext | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        job: JobSpec | None = None,
        python: str | None = None,
        scheduler: str | None = None,
        token: str | None = None,
    ) -> None:
        job = _checked(job)
        if max_workers is not None:
            if max_workers <= 0:
                raise ValueError("max_workers must be greater than 0")
            job = replace(job, resources=replace(job.resources or Resources(), max=max_workers))
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if not isinstance(max_tasks_per_child, int | None):
            raise TypeError("max_tasks_per_child must be an integer")
        if max_tasks_per_child is not None and max_tasks_per_child <= 0:
            raise ValueError("max_tasks_per_child must be at least 1")
        if mp_context is not None:
            warnings.warn("mp_context has no effect, as the cluster starts the hosts.", stacklevel=2)
        initargs = tuple(initargs)
        self._link = opening.open_functions(python or "", max_tasks_per_child, job, scheduler, token)
        self._sender = functions.Sender(self._link, initializer, initargs)
        self.job_id = self._link.job_id
        weakref.finalize(self, self._link.close).atexit = False

    def submit(
        self, fn: Callable[Parameters, Value], /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Future[Value]:
        if isinstance(fn, Shared):  # From `map`.
            return self._link.submit(self._sender.dump, (fn.number, *args, None), fn)
        return self._link.submit(self._sender.dump, (fn, args, kwargs))

    def map(self, fn: Callable[..., Value], *iterables: Iterable[Any], **options: Any) -> Iterator[Value]:
        """Calls are batched by how long they take, so `chunksize` is rarely needed."""
        if (size := options.pop("chunksize", 1)) < 1:
            raise ValueError("chunksize must be at least 1")
        calls = zip(*iterables, strict=False)
        chunks = iter(lambda: tuple(itertools.islice(calls, size)), ())
        self._link.check_open()
        function = self._link.share(Kind.FUNCTION, *self._sender.dump(fn))
        return _flattened(super().map(cast(Callable[..., list[Value]], function), chunks, **options))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._link.close(cancel=cancel_futures)
        if wait:
            self._link.wait()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._link.close(abandon=isinstance(error, KeyboardInterrupt))
        self._link.wait()


def _dump_request(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[bytes, tuple[()]]:
    return pickling.dump((arguments, keywords)), ()


def _flattened(chunks: Iterator[list[Value]]) -> Iterator[Value]:
    """Unlike a chain, it can be closed, which cancels the calls that are left."""
    for chunk in chunks:
        yield from chunk


def _checked(job: object) -> JobSpec:
    if not isinstance(job, JobSpec | None):
        raise InvalidRequest(f"Expected a JobSpec, not a {type(job).__name__}.")
    return job or JobSpec()

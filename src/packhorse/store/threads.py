"""Runs the store's blocking calls off the event loop: writes on one thread, in order, and reads on others."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection, Engine

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")


class Store:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._writer = ThreadPoolExecutor(1, "store-writer")
        self._readers = ThreadPoolExecutor(2, "store-reader")
        self._searcher = ThreadPoolExecutor(1, "store-searcher")
        self._local = threading.local()
        self._connections: list[Connection] = []

    def write(
        self,
        work: Callable[Concatenate[Connection, Arguments], Answer],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> "asyncio.Future[Answer]":
        """Run `work` in a transaction that is on disk when this completes."""
        return self._run(self._writer, lambda connection: work(connection, *args, **kwargs))

    def read(
        self,
        work: Callable[Concatenate[Connection, Arguments], Answer],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> "asyncio.Future[Answer]":
        """Run `work` on one consistent view of what has been committed."""
        return self._run(self._readers, lambda connection: work(connection, *args, **kwargs))

    def search(
        self,
        work: Callable[Concatenate[Connection, Arguments], Answer],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> "asyncio.Future[Answer]":
        """Like `read`, for work that may take seconds. It waits only for its own kind, and holds up nothing else."""
        return self._run(self._searcher, lambda connection: work(connection, *args, **kwargs))

    def look_up(
        self,
        work: Callable[Concatenate[Connection, Arguments], Answer],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Answer:
        """Like `read`, but at once. It is for one row by its key, which takes less than a change of thread does."""
        return self._transact(lambda connection: work(connection, *args, **kwargs))

    def close(self) -> None:
        self._writer.shutdown()
        self._readers.shutdown()
        self._searcher.shutdown(cancel_futures=True)
        for connection in self._connections:
            connection.close()
        self._engine.dispose()

    def _run(self, threads: ThreadPoolExecutor, work: Callable[[Connection], Answer]) -> "asyncio.Future[Answer]":
        return asyncio.get_running_loop().run_in_executor(threads, self._transact, work)

    def _transact(self, work: Callable[[Connection], Answer]) -> Answer:
        connection: Connection | None = getattr(self._local, "connection", None)
        if connection is None:
            connection = self._local.connection = self._engine.connect()
            self._connections.append(connection)
        with connection.begin():
            return work(connection)

"""The head's end of the processes that run filter programs. A few are kept, as one takes longer to start than most
filters take to run."""

import asyncio
from asyncio.subprocess import PIPE, Process
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec import msgpack

from packhorse.model.protocol.filters import LENGTH_BYTES, FilterOutcome, FilterRun, frame

_MOST_IDLE = 4
_SLACK_SECONDS = 30
"""For a worker's own work, beyond what its programs may take."""
_LEAVING_SECONDS = 10


class FilterWorkers:
    def __init__(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        """`command` starts a worker, given the account that it is to become."""
        self._command, self._variables = command, variables
        self._idle: list[tuple[str, Process]] = []

    async def run(self, run: FilterRun, user: str) -> FilterOutcome:
        worker = await self._hire(user)
        try:
            async with asyncio.timeout(len(run.programs) * run.seconds + _SLACK_SECONDS):
                outcome = await _exchange(worker, run)
        except BaseException:
            await _dismiss(worker)
            raise
        if outcome.exit_code is not None and len(self._idle) < _MOST_IDLE:
            self._idle.append((user, worker))
        else:
            await _dismiss(worker)
        return outcome

    async def close(self) -> None:
        await asyncio.gather(*(_dismiss(worker) for _, worker in self._idle))

    async def _hire(self, user: str) -> Process:
        while self._idle:
            account, worker = self._idle.pop()
            if account == user and worker.returncode is None:
                return worker
            await _dismiss(worker)
        # In a process session of its own, it is left to clear up when the head's whole group is killed.
        return await asyncio.create_subprocess_exec(
            *self._command, user, stdin=PIPE, stdout=PIPE, env=self._variables, cwd="/", start_new_session=True
        )


async def _exchange(worker: Process, run: FilterRun) -> FilterOutcome:
    assert worker.stdin and worker.stdout
    worker.stdin.write(frame(run))
    length = int.from_bytes(await worker.stdout.readexactly(LENGTH_BYTES))
    return msgpack.decode(await worker.stdout.readexactly(length), type=FilterOutcome)


async def _dismiss(worker: Process) -> None:
    with suppress(ProcessLookupError):
        worker.terminate()
        try:
            await asyncio.wait_for(worker.wait(), _LEAVING_SECONDS)
        except TimeoutError:
            worker.kill()

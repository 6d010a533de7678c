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
"""For a warden's own work, beyond what its programs may take."""
_LEAVING_SECONDS = 10


class Wardens:
    def __init__(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        """`command` starts a warden, given the account that it is to become."""
        self._command, self._variables = command, variables
        self._idle: list[tuple[str, Process]] = []

    async def run(self, run: FilterRun, user: str) -> FilterOutcome:
        warden = await self._hire(user)
        try:
            async with asyncio.timeout(len(run.programs) * run.seconds + _SLACK_SECONDS):
                outcome = await _exchange(warden, run)
        except BaseException:
            await _dismiss(warden)
            raise
        if outcome.exit_code is not None and len(self._idle) < _MOST_IDLE:
            self._idle.append((user, warden))
        else:
            await _dismiss(warden)
        return outcome

    async def close(self) -> None:
        await asyncio.gather(*(_dismiss(warden) for _, warden in self._idle))

    async def _hire(self, user: str) -> Process:
        while self._idle:
            account, warden = self._idle.pop()
            if account == user and warden.returncode is None:
                return warden
            await _dismiss(warden)
        # In a session of its own, it is left to clear up when the head's whole group is killed.
        return await asyncio.create_subprocess_exec(
            *self._command, user, stdin=PIPE, stdout=PIPE, env=self._variables, cwd="/", start_new_session=True
        )


async def _exchange(warden: Process, run: FilterRun) -> FilterOutcome:
    assert warden.stdin and warden.stdout
    warden.stdin.write(frame(run))
    length = int.from_bytes(await warden.stdout.readexactly(LENGTH_BYTES))
    return msgpack.decode(await warden.stdout.readexactly(length), type=FilterOutcome)


async def _dismiss(warden: Process) -> None:
    with suppress(ProcessLookupError):
        warden.terminate()
        try:
            await asyncio.wait_for(warden.wait(), _LEAVING_SECONDS)
        except TimeoutError:
            warden.kill()

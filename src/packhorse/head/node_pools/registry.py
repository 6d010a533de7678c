"""The pools of a head. Each has a controller of its own, so a provider that hangs holds up no other pool."""

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import asdict, replace

from packhorse.client import endpoints
from packhorse.head.auth.callers import Callers
from packhorse.head.commit_loop import Head
from packhorse.head.node_pools.controller import NOT_LISTENING, POOLS, PoolController
from packhorse.head.nodes.outputs import Outputs
from packhorse.model.api.node_pools import (
    GIVE_BACK_SECONDS,
    MAX_POOLS,
    Pool,
    PoolChange,
    PoolInfo,
    PoolRecord,
    PoolRemoval,
    Provider,
)
from packhorse.model.errors import InvalidRequest, LimitReached, NotFound, WrongState, suggestion


class Pools:
    def __init__(self, head: Head, callers: Callers, outputs: Outputs, address: str, flag: Path | None) -> None:
        """`address` is what nodes call the head. The file `flag` exists while there may be an allocation."""
        self._head, self._callers, self._address, self._flag = head, callers, address, flag
        self._outputs = outputs
        self._flagged: bool | None = None
        self._providers: Mapping[str, Callable[[Pool], Provider]] = {}
        self._controllers: dict[str, PoolController] = {}
        self._unstarted: asyncio.Queue[PoolController] = asyncio.Queue()
        self._loaded = asyncio.Event()

    async def run(self, providers: Mapping[str, Callable[[Pool], Provider]]) -> None:
        self._providers = providers
        for record in (await self._head.store.read(POOLS.items)).values():
            self._unstarted.put_nowait(self._keep(record))
        self._loaded.set()
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(self._run(await self._unstarted.get()))

    async def describe(self, name: str | None = None) -> list[PoolInfo]:
        await self._loaded.wait()
        return [(await self._find(each)).describe() for each in ([name] if name else sorted(self._controllers))]

    async def add(self, spec: Pool) -> None:
        await self._loaded.wait()
        if spec.provider not in self._providers:
            raise InvalidRequest(f"There is no provider {spec.provider!r}. There is {', '.join(self._providers)}.")
        if not (spec.address or self._address):
            raise WrongState(NOT_LISTENING)
        endpoints.addresses(spec.address)  # A bad one is refused here.
        _check_size(spec)
        self._check_room(spec)
        await self._providers[spec.provider](spec).check()
        self._check_room(spec)  # Another request may have come meanwhile.
        controller = self._keep(PoolRecord(spec=spec, prefix=f"{spec.name}-{secrets.token_hex(3)}-"))
        try:
            await controller.save()
        finally:
            self._unstarted.put_nowait(controller)

    async def change(self, name: str, change: PoolChange) -> None:
        controller = await self._find(name)
        spec = replace(
            controller.record.spec, **{key: value for key, value in asdict(change).items() if value is not None}
        )
        _check_size(spec)
        controller.record.spec = spec
        controller.hurry()
        await controller.save()

    async def remove(self, name: str, how: PoolRemoval) -> None:
        controller = await self._find(name)
        controller.record.removal = how
        controller.hurry()
        await controller.save()

    async def give_back(self) -> None:
        """Wait, for a while, until the controllers of a head that is stopping have no allocation left."""
        await self._loaded.wait()
        deadline = time.monotonic() + GIVE_BACK_SECONDS
        for controller in self._controllers.values():
            controller.hurry(patient=False)
        while self._has_allocations() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for controller in list(self._controllers.values()):
            await controller.save()
        self._set_flag()

    def _keep(self, record: PoolRecord) -> PoolController:
        provider = self._providers[record.spec.provider](record.spec)
        controller = self._controllers[record.spec.name] = PoolController(
            self._head, self._callers, self._outputs, record, provider, self._address
        )
        return controller

    async def _run(self, controller: PoolController) -> None:
        await controller.run(self._set_flag)
        del self._controllers[controller.record.spec.name]
        self._set_flag()

    async def _find(self, name: str) -> PoolController:
        await self._loaded.wait()
        if name.lower() not in self._controllers:
            raise NotFound(f"There is no pool {name!r}.{suggestion(name, self._controllers)}")
        return self._controllers[name.lower()]

    def _check_room(self, spec: Pool) -> None:
        if other := self._controllers.get(spec.name):
            raise WrongState(
                f"There is already a pool {spec.name}." + " It is being removed." * bool(other.record.removal),
                field="name",
            )
        if len(self._controllers) >= MAX_POOLS:
            raise LimitReached(f"There can be at most {MAX_POOLS} pools.")

    def _has_allocations(self) -> bool:
        return any(controller.record.allocations for controller in self._controllers.values())

    def _set_flag(self) -> None:
        if self._flag and (wanted := self._has_allocations()) != self._flagged:
            with suppress(OSError):  # The disk may be full.
                self._flag.touch() if wanted else self._flag.unlink(missing_ok=True)
                self._flagged = wanted


def _check_size(spec: Pool) -> None:
    if 0 < spec.max_nodes < spec.nodes_per_allocation:
        raise InvalidRequest(
            f"The maximum must be 0, or at least the {spec.nodes_per_allocation} nodes of one allocation."
        )

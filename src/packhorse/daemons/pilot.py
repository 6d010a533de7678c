"""A node manager inside a pool's allocation: `python -m packhorse.daemons.pilot PROVIDER TICKET`.

Nothing outlives it and nothing restarts it, so when it ends it ends its tasks too, and leaves no file behind.
"""

import asyncio
import logging
import os
import shutil
import signal
import ssl
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import msgspec
import uvloop
from msgspec.structs import replace

from packhorse.client import endpoints
from packhorse.client.wire import trust
from packhorse.daemons import logs
from packhorse.daemons.node import NodeConfig, RemoteHead, serve
from packhorse.daemons.providers import PROVIDERS
from packhorse.model.api.node_pools import Grant, Ticket
from packhorse.model.errors import PackhorseError, Unauthenticated, first_cause
from packhorse.model.protocol.messages import Core, Hardware
from packhorse.node import nvml
from packhorse.node.posix import machine
from packhorse.node.posix.process import processes
from packhorse.node.posix.teardown import end_everything

_FIRST_CONTACT_SECONDS = 120
_LONGEST_PROBE_GAP = 30
_HUSH_SECONDS = 3
_KILL_SECONDS = 5


def hardware(grant: Grant, end_time: float) -> Hardware:
    found, cpus = machine.hardware(grant.cores, gpus=nvml.offered(grant.gpus)), tuple(sorted(os.sched_getaffinity(0)))
    cores = found.cores
    if len(cpus) > grant.cores:  # Nothing says which of them are the allocation's, so no task is pinned to any.
        cores = tuple(Core(core.id, core.socket, cpus) for core in cores)
    return replace(found, cores=cores, memory_mb=grant.memory_mb or found.memory_mb, end_time=end_time)


async def _watch_head(ticket: Ticket, context: ssl.SSLContext) -> NoReturn:
    """An allocation must not be held for a head that is gone, or that a firewall hides."""
    patience, heard_at, cause = min(ticket.head_timeout, _FIRST_CONTACT_SECONDS), time.monotonic(), ""
    while True:
        for address in endpoints.addresses(ticket.address):
            try:
                (await asyncio.to_thread(trust.connect, address, context)).close()
            except (OSError, UnicodeError) as error:
                cause = getattr(error, "strerror", "") or str(error)
            else:
                patience, heard_at = ticket.head_timeout, time.monotonic()
                break
        else:
            if time.monotonic() > heard_at + patience:
                raise PackhorseError(f"Cannot reach the head at {ticket.address} for {patience:.0f} s: {cause}.")
        await asyncio.sleep(min(patience / 4, _LONGEST_PROBE_GAP))


async def _serve(node: NodeConfig, ticket: Ticket, credential: str) -> None:
    context = trust.context_for(ticket.authority)
    async with asyncio.TaskGroup() as group:
        group.create_task(_watch_head(ticket, context))
        await serve(node, RemoteHead(ticket.address, context, credential), asyncio.Event())


def _leave(node: NodeConfig, status: int) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGCONT, signal.SIG_IGN)
    end_everything(node.folder, node.sockets)
    deadline = time.monotonic() + _KILL_SECONDS
    while orphans := list(filter(processes.is_alive, processes.descendants(os.getpid()))):
        if time.monotonic() > deadline:
            break
        processes.send(orphans, signal.SIGKILL)
        time.sleep(0.01)
    shutil.rmtree(node.folder.parent, ignore_errors=True)
    os._exit(status)


def _run(provider: str, path: str) -> NoReturn:
    began = time.time()
    try:
        ticket = msgspec.json.decode(Path(path).read_bytes(), type=Ticket)
    except (OSError, msgspec.DecodeError) as error:
        raise PackhorseError(
            f"Cannot read the ticket: {error}. The nodes must share that folder with the head."
        ) from None
    grants = import_module(PROVIDERS[provider].on_a_node)
    grant = grants.read(os.environ)
    end_time = began + (ticket.time_limit if grant.seconds_left is None else grant.seconds_left)
    for name in [name for name in os.environ if name.startswith(grants.PREFIXES)]:
        del os.environ[name]
    (name, credential), offered = ticket.credentials[grant.rank], hardware(grant, end_time)
    top = Path(tempfile.mkdtemp(prefix=f"packhorse-{name}-"))
    node = NodeConfig(
        name=name,
        hardware=offered,
        folder=top / "node",
        sockets=top / "runners",
        job_files=top / "jobs",
        variables={"CCP_DATA": str(top), "CCP_SCHEDULER": ticket.address},
        remote=True,
    )
    # The tasks get the SIGTERM that ends an allocation too, and their deaths must not be reported as their failures.
    # So these handlers act at once, not through the event loop. Slurm sends SIGCONT to all before SIGTERM to any.
    signal.signal(signal.SIGCONT, lambda *_: time.sleep(_HUSH_SECONDS))
    signal.signal(signal.SIGTERM, lambda *_: _leave(node, 0))
    processes.become_subreaper()  # That SIGTERM ends the runners, and Slurm may not know what they leave behind.
    status = 1
    try:
        uvloop.run(_serve(node, ticket, credential))
    except* Unauthenticated:
        print(f"The head has no more use for {name}.", file=sys.stderr, flush=True)
        status = 0
    except* (PackhorseError, OSError) as errors:
        print(first_cause(errors), file=sys.stderr, flush=True)
    except* Exception:
        logging.exception("the pilot failed")
    _leave(node, status)


def main() -> None:
    try:
        logs.start()
        _run(*sys.argv[1:])
    except (PackhorseError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

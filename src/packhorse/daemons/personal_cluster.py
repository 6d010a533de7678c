"""A daemon of a personal cluster: `python -m packhorse.daemons.personal_cluster HOME DAEMON LOCK_DESCRIPTOR`."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvloop
from msgspec.structs import replace

from packhorse.client.home import Home, open_socket_path
from packhorse.client.personal import supervisor
from packhorse.daemons import event_loop, logs
from packhorse.daemons.upkeep import Upkeep
from packhorse.model.errors import PackhorseError, first_cause
from packhorse.system.entry import tune_collector

log = logging.getLogger("packhorse")


@contextmanager
def _loading() -> Iterator[None]:
    """The first command waits for these imports, so they collect no garbage and read no certificates.

    aiohttp would read all of the system's authorities twice, and the head dials nobody with it.
    """
    gc.disable()
    os.environ["SSL_CERT_FILE"] = os.devnull  # A daemon inherits none.
    try:
        yield
    finally:
        del os.environ["SSL_CERT_FILE"]
        gc.freeze()
        gc.enable()


async def _serve_head(home: Home, layout: supervisor.Layout, stop: asyncio.Event) -> None:
    with _loading():
        from packhorse.daemons import head
        from packhorse.head import server

    await server.serve(head.personal(home, layout, _variables(home)), stop)


async def _serve_node(home: Home, layout: supervisor.Layout, name: str, stop: asyncio.Event) -> None:
    from packhorse.daemons import node
    from packhorse.node import nvml
    from packhorse.node.posix import machine

    names = layout.node_names(home)
    folder, position = Path(home.node(name)), names.index(name)
    hardware = machine.hardware(layout.cores, position, nvml.offered(layout.gpus, position, len(names)))
    config = node.NodeConfig(
        name=name,
        hardware=replace(hardware, memory_mb=layout.memory_mb or hardware.memory_mb),
        folder=folder,
        sockets=Path(home.runner_sockets(name)),
        job_files=folder / "jobs",
        variables=_variables(home),
        personal=True,
    )
    await node.serve(config, open_socket_path(home.run)[0], stop)


def _variables(home: Home) -> dict[str, str]:
    """With PACKHORSE_HOME, `job` finds this cluster when a task runs it."""
    return {"CCP_DATA": home.state, "CCP_SCHEDULER": home.name, "PACKHORSE_HOME": home.root}


async def _serve(home: Home, daemon: str, upkeep: Upkeep) -> None:
    stop = event_loop.stop_on_signal()
    watch = asyncio.create_task(upkeep.watch(stop))
    layout = supervisor.read_layout(home)
    if daemon == supervisor.HEAD:
        await _serve_head(home, layout, stop)
    else:
        await _serve_node(home, layout, daemon.removeprefix(supervisor.node_daemon("")), stop)
    watch.cancel()


def main() -> None:
    root, daemon, lock = sys.argv[1], sys.argv[2], int(sys.argv[3])
    if os.fork():  # The command that started it may live long, and must not be left with a zombie.
        os._exit(0)
    tune_collector()
    os.set_inheritable(lock, False)
    os.write(lock, str(os.getpid()).encode())
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    home = Home(root)
    upkeep = Upkeep(home, daemon, lock)
    try:
        logs.start()
        uvloop.run(_serve(home, daemon, upkeep))
    except* PackhorseError as errors:
        log.error("%s%s", supervisor.FAILURE_PREFIX, first_cause(errors))
    finally:
        upkeep.leave()


if __name__ == "__main__":
    main()

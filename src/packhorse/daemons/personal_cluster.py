"""A daemon of a personal cluster: `python -m packhorse.daemons.personal_cluster HOME DAEMON LOCK_DESCRIPTOR`."""

import asyncio
import logging
import os
import signal
import sys
from functools import partial
from pathlib import Path

import uvloop

from packhorse.client import endpoints, machines
from packhorse.client.home import Home, open_socket_path
from packhorse.client.personal import supervisor
from packhorse.daemons import wiring
from packhorse.daemons.upkeep import Upkeep
from packhorse.model.errors import PackhorseError, first_cause
from packhorse.model.protocol.hooks import HEAD_HOST
from packhorse.system.entry import tune_collector

log = logging.getLogger("packhorse")

_PERSONAL_HISTORY_DAYS = 365


async def _serve_head(home: Home, layout: supervisor.Layout, stop: asyncio.Event) -> None:
    from packhorse.daemons.head_parts import EXTENSIONS
    from packhorse.head.auth.tls import own_keys
    from packhorse.head.server import HeadConfig, serve
    from packhorse.model.spec.settings import Settings
    from packhorse.node.posix.process.account import current_account

    folder, socket_path, own = Path(home.state), open_socket_path(home.run)[0], Path(home.node(HEAD_HOST))
    sockets = Path(home.runner_sockets(HEAD_HOST))
    config = HeadConfig(
        name=home.name,
        folder=folder,
        network_file_system=machines.is_on_network(home.state),
        socket_path=socket_path,
        listen=layout.listen,
        address=_address(layout),
        keys=own_keys(folder, wiring.own_names(home.name, *(layout.listen or ())[:1])),
        defaults=wiring.new_cluster(folder, Settings(history_days=_PERSONAL_HISTORY_DAYS), "127.0.0.0/255.0.0.0"),
        own_host=partial(wiring.serve_own_host, own, sockets, own / "jobs", _variables(home), socket_path),
        extensions=EXTENSIONS,
        sole_user=current_account().name,
        node_names=layout.node_names(home),
    )
    await serve(config, stop)


async def _serve_node(home: Home, layout: supervisor.Layout, name: str, stop: asyncio.Event) -> None:
    from packhorse.node import nvml
    from packhorse.node.posix import machine

    names = layout.node_names(home)
    folder, position = Path(home.node(name)), names.index(name)
    node = wiring.NodeConfig(
        name=name,
        hardware=machine.hardware(layout.cores, position, nvml.offered(layout.gpus, position, len(names))),
        folder=folder,
        sockets=Path(home.runner_sockets(name)),
        job_files=folder / "jobs",
        variables=_variables(home),
        personal=True,
    )
    await wiring.serve_node(node, open_socket_path(home.run)[0], stop)


def _address(layout: supervisor.Layout) -> str:
    """On a cluster, the nodes know a login node by its own name, which need not be the one that the world uses."""
    if layout.listen is None:
        return ""
    host, port = layout.listen
    return endpoints.show_address((os.uname().nodename.lower() if host in ("0.0.0.0", "::") else host, port))


def _variables(home: Home) -> dict[str, str]:
    """With PACKHORSE_HOME, `job` finds this cluster when a task runs it."""
    return {"CCP_DATA": home.state, "CCP_SCHEDULER": home.name, "PACKHORSE_HOME": home.root}


async def _serve(home: Home, daemon: str, upkeep: Upkeep) -> None:
    stop = wiring.stop_on_signal()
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
        wiring.start_logging()
        uvloop.run(_serve(home, daemon, upkeep))
    except* PackhorseError as errors:
        log.error("%s%s", supervisor.FAILURE_PREFIX, first_cause(errors))
    finally:
        upkeep.leave()


if __name__ == "__main__":
    main()

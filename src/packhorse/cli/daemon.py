"""The background processes of a personal cluster: `python -m packhorse.cli.daemon HOME DAEMON LOCK_DESCRIPTOR`."""

import asyncio
import logging
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import uvloop

from packhorse.client import personal
from packhorse.client.home import Home, host_name
from packhorse.model import text
from packhorse.model.errors import PackhorseError

log = logging.getLogger("packhorse")

_WATCH_SECONDS = 15
"""A daemon that is missing twice in a row is started again: well before a node would count as unreachable."""
_PERSONAL_HISTORY_DAYS = 365


async def _serve_head(home: Home, layout: personal.Layout, stop: asyncio.Event) -> None:
    from packhorse.head.server import HeadConfig, serve
    from packhorse.model.records import ClusterRecord
    from packhorse.model.settings import Settings
    from packhorse.node.posix.account import current_account

    https = None
    if layout.listen:
        from packhorse.head.tls import server_context

        hosts = [host_name(), os.uname().nodename, "localhost", "127.0.0.1", layout.listen[0]]
        https = (*layout.listen, server_context(Path(home.certificate), hosts))
    registrations = Path(home.state, "ServiceRegistration")
    registrations.mkdir(exist_ok=True)
    variables = {
        "CCP_CLUSTER_NAME": host_name(),
        "CCP_MPI_NETMASK": "127.0.0.0/255.0.0.0",
        "CCP_SERVICEREGISTRATION_PATH": text.escape(str(registrations)),
        "WCF_NETWORKPREFIX": "Enterprise",
    }
    config = HeadConfig(
        name=host_name(),
        owner=current_account().name,
        database=Path(home.state, "packhorse.db"),
        network_file_system=personal.is_on_network(home.state),
        socket_path=home.open_socket_path()[0],
        https=https,
        defaults=ClusterRecord(settings=Settings(history_days=_PERSONAL_HISTORY_DAYS), env=variables),
        node_names=layout.node_names,
    )
    await serve(config, stop)


async def _serve_node(home: Home, layout: personal.Layout, name: str, stop: asyncio.Event) -> None:
    from packhorse.node.output import OutputStore
    from packhorse.node.posix import machine
    from packhorse.node.posix.executor import PosixExecutor

    folder = Path(home.node(name))
    folder.mkdir(parents=True, exist_ok=True)
    hardware = machine.hardware(layout.cores, layout.node_names.index(name))
    system = {
        "PATH": os.environ.get("PATH", os.defpath),
        "CCP_DATA": home.state,
        "CCP_HOME": sys.prefix,
        "CCP_JOBTEMPLATE": "Default",
        "CCP_SCHEDULER": host_name(),
        "PACKHORSE_HOME": home.root,  # So that `job`, run by a task, finds this cluster.
    }
    output = OutputStore(folder / "output")
    system = text.map_strings(text.escape, system)
    executor = PosixExecutor(folder, Path(home.runner_sockets(name)), hardware, system, output)
    # Only now, so that the fork server starts up while this process imports its HTTP client.
    from aiohttp import UnixConnector

    from packhorse.node.manager import NodeManager

    manager = NodeManager(name, hardware, machine.records_identity(folder), executor, output)
    async with asyncio.TaskGroup() as group:
        running = group.create_task(manager.run(UnixConnector(home.open_socket_path()[0], limit=0), "http://localhost"))
        await stop.wait()
        running.cancel()


async def _watch(home: Home, lock: int, stop: asyncio.Event) -> None:
    """Restart the other daemons if they crash, and stop if the cluster's folder is removed."""
    missed: set[str] = set()
    while os.fstat(lock).st_nlink:
        await asyncio.sleep(_WATCH_SECONDS)
        with suppress(PackhorseError):
            daemons = personal.read_layout(home).daemons
            missing = {daemon for daemon in daemons if personal.running_pid(home, daemon) is None}
            if missing & missed and not os.path.exists(home.stopped):
                log.warning("starting %s again", ", ".join(sorted(missing)))
                await asyncio.to_thread(personal.start, home, unless_stopped=True)
            missed = missing
    stop.set()


async def _serve(home: Home, daemon: str, lock: int) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    watch = asyncio.create_task(_watch(home, lock, stop))
    layout = personal.read_layout(home)
    if daemon == personal.HEAD:
        await _serve_head(home, layout, stop)
    else:
        await _serve_node(home, layout, daemon.removeprefix(personal.node_daemon("")), stop)
    watch.cancel()


def main() -> None:
    root, daemon, lock = sys.argv[1], sys.argv[2], int(sys.argv[3])
    if os.fork():  # The command that started it may live long, and must not be left with a zombie.
        os._exit(0)
    os.set_inheritable(lock, False)
    os.write(lock, str(os.getpid()).encode())
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    try:
        uvloop.run(_serve(Home(root), daemon, lock))
    except* PackhorseError as errors:
        log.error("%s%s", personal.FAILURE_PREFIX, errors.exceptions[0])


if __name__ == "__main__":
    main()

"""Wires up a head or a node manager, for the personal and the system-wide cluster alike."""

import asyncio
import logging
import os
import signal
import socket
import ssl
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from packhorse.daemons import logs
from packhorse.model import text
from packhorse.model.protocol.hooks import HEAD_HOST
from packhorse.model.protocol.messages import PROTOCOL_VERSION, Core, Hardware, Heartbeat, Hello
from packhorse.model.records import ClusterRecord
from packhorse.model.spec.settings import Settings
from packhorse.system.host_names import host_name
from packhorse.system.limits import allow_more_descriptors

if TYPE_CHECKING:
    from packhorse.node.executor import Executor
    from packhorse.system.output_store import OutputStore


class NodeConfig(Struct, kw_only=True):
    name: str
    hardware: Hardware
    folder: Path
    sockets: Path
    job_files: Path
    variables: dict[str, str]
    groups: list[str] = []
    remote: bool = False
    personal: bool = False


class RemoteHead(Struct):
    address: str
    """HOST:PORT, or several with commas between."""
    context: ssl.SSLContext
    credential: str


def start_logging(handler: logging.Handler | None = None) -> None:
    """The first call decides where the log goes; by default, to standard error."""
    logging.basicConfig(handlers=[handler := handler or logging.StreamHandler()])
    handler.setFormatter(logs.chosen_format())
    logging.getLogger("packhorse").setLevel(logging.INFO)
    logging.raiseExceptions = False  # The log may be on the disk that is full.


def stop_on_signal() -> asyncio.Event:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    if sys.platform == "win32":
        for number in (signal.SIGBREAK, signal.SIGINT):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
    else:
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
    return stop


def own_names(*more: str) -> list[str]:
    return [host_name(), socket.gethostname(), "localhost", "127.0.0.1", *more]


def new_cluster(folder: Path, settings: Settings, netmask: str) -> ClusterRecord:
    registrations = folder / "ServiceRegistration"
    registrations.mkdir(exist_ok=True)
    variables = {
        "CCP_CLUSTER_NAME": host_name(),
        "CCP_MPI_NETMASK": netmask,
        "CCP_SERVICEREGISTRATION_PATH": text.escape(str(registrations)),
        "WCF_NETWORKPREFIX": "Enterprise",
    }
    return ClusterRecord(settings=settings, env=variables)


def _steady_hardware(node: NodeConfig) -> Hardware:
    """While work is out, the node offers what it did before, whatever the affinity of whoever restarts it."""
    memo, spools = node.folder / "hardware.json", node.folder / "spools"
    with suppress(OSError, msgspec.DecodeError):
        if any(spools.iterdir()):
            return msgspec.json.decode(memo.read_bytes(), type=Hardware)
    with suppress(OSError):
        memo.write_bytes(msgspec.json.encode(node.hardware))
    return node.hardware


async def serve_own_host(
    folder: Path, sockets: Path, job_files: Path, variables: dict[str, str], socket_path: str, wanted: asyncio.Event
) -> None:
    """The node manager inside a head, which runs the head's hooks. It offers nothing, and the scheduler knows that."""
    if not any((folder / "spools").glob("*")):
        await wanted.wait()
    hardware = Hardware((Core(0, 0, ()),), 0)
    node = NodeConfig(
        name=HEAD_HOST, hardware=hardware, folder=folder, sockets=sockets, job_files=job_files, variables=variables
    )
    while True:
        try:
            await serve_node(node, socket_path, asyncio.Event())
        except OSError as error:  # A full disk must not end the head.
            logging.getLogger("packhorse").error("cannot run the head's hooks: %s", error)
            await asyncio.sleep(5)


async def serve_node(node: NodeConfig, head: str | RemoteHead, stop: asyncio.Event) -> None:
    """`head` may be the path of a socket."""
    from packhorse.node.posix import machine
    from packhorse.node.posix.executor import PosixExecutor
    from packhorse.system.output_store import OutputStore

    node.folder.mkdir(0o700, parents=True, exist_ok=True)
    system = {"PATH": text.escape(os.environ.get("PATH", os.defpath))} | install_variables(node)
    node.hardware = _steady_hardware(node)
    output = OutputStore(node.folder / "output")
    executor = PosixExecutor(
        node.folder, node.sockets, node.hardware, system, output, job_files=node.job_files, personal=node.personal
    )
    allow_more_descriptors()  # Tasks keep the limit that the fork server has just inherited.
    await manage(node, executor, output, machine.incarnation(node.folder), head, stop)


def install_variables(node: NodeConfig) -> dict[str, str]:
    variables = {"CCP_HOME": sys.prefix, "CCP_JOBTEMPLATE": "Default"} | node.variables
    return {name: text.escape(value) for name, value in variables.items()}


async def manage(
    node: NodeConfig,
    executor: "Executor",
    output: "OutputStore",
    incarnation: str,
    head: str | RemoteHead,
    stop: asyncio.Event,
) -> None:
    # Only now, so that the fork server starts up while this process imports its HTTP client.
    from aiohttp import TCPConnector, UnixConnector

    from packhorse.node.manager import NodeManager

    hello = Hello(
        PROTOCOL_VERSION,
        node.name,
        os.getpid(),
        node.hardware,
        incarnation,
        Heartbeat([], []),
        node.groups,
        node.remote,
    )
    manager = NodeManager(hello, executor, output)
    if isinstance(head, str):
        serving = manager.run(UnixConnector(head, limit=0), ["http://localhost"])
    else:
        urls = [f"https://{address}" for address in head.address.split(",")]
        serving = manager.run(TCPConnector(ssl=head.context, limit=0), urls, head.credential)
    async with asyncio.TaskGroup() as group:
        running = group.create_task(serving)
        await stop.wait()
        running.cancel()

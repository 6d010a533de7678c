"""Configures the head of a personal or a system-wide cluster."""

import asyncio
import logging
import os
import socket
from functools import partial
from pathlib import Path

from packhorse.client import endpoints
from packhorse.client.home import Home, open_socket_path, system_folder
from packhorse.client.machines import is_on_network
from packhorse.client.personal.supervisor import Layout
from packhorse.daemons import head_parts, providers
from packhorse.daemons.services import HeadSetup
from packhorse.head.auth import tls
from packhorse.head.server import HeadConfig
from packhorse.model import text
from packhorse.model.protocol.hooks import HEAD_HOST
from packhorse.model.protocol.messages import Core, Hardware
from packhorse.model.records import ClusterRecord
from packhorse.model.spec.settings import Settings
from packhorse.node.posix.process.account import current_account
from packhorse.system.host_names import host_name

log = logging.getLogger("packhorse")

_PERSONAL = Settings(history_days=365)
_SYSTEM_WIDE = Settings(
    administrator_groups=("packhorse-admin",), operator_groups=("packhorse-operator",), fair_share=True
)
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def personal(home: Home, layout: Layout, variables: dict[str, str]) -> HeadConfig:
    """`variables` are those that the cluster gives to its tasks and hooks."""
    folder, socket_path, own = Path(home.state), open_socket_path(home.run)[0], Path(home.node(HEAD_HOST))
    sockets, names, address = Path(home.runner_sockets(HEAD_HOST)), [home.name], ""
    if layout.listen:
        host, port = layout.listen
        names.append(host)
        # On a cluster, the nodes know a login node by its own name, which need not be the one that the world uses.
        address = endpoints.show_address((os.uname().nodename.lower() if host in _LOOPBACK_OF else host, port))
    return HeadConfig(
        name=home.name,
        folder=folder,
        network_file_system=is_on_network(home.state),
        socket_path=socket_path,
        listen=layout.listen,
        address=address,
        keys=_own_keys(folder, names),
        defaults=_new_cluster(folder, _PERSONAL, "127.0.0.0/255.0.0.0"),
        providers=providers.ON_THE_HEAD,
        own_host=partial(_serve_own_host, own, sockets, own / "jobs", variables, socket_path),
        extensions=head_parts.extensions(folder, {"PACKHORSE_HOME": home.root, "PACKHORSE_SYSTEM_DIR": os.devnull}, ""),
        sole_user=current_account().name,
        node_names=layout.node_names(home),
    )


def system_wide(folder: Path, setup: HeadSetup) -> HeadConfig:
    root, socket_path, own = folder.parent, open_socket_path(system_folder())[0], folder / "hooks"
    names, (host, port) = [name for name, _ in endpoints.addresses(setup.address)], setup.listen
    # Hooks and filters call the head with a token: on this machine, unless the site's certificate lacks that name.
    address = setup.address if setup.site_keys else endpoints.show_address((_LOOPBACK_OF.get(host, host), port))
    variables = {"CCP_DATA": str(root), "CCP_SCHEDULER": address}
    return HeadConfig(
        name=host_name(),
        folder=folder,
        network_file_system=is_on_network(str(folder)),
        socket_path=socket_path,
        listen=setup.listen,
        address=setup.address,
        keys=tls.site_keys(*setup.site_keys) if setup.site_keys else _own_keys(folder, names),
        defaults=_new_cluster(root, _SYSTEM_WIDE, "0.0.0.0/0.0.0.0"),
        providers=providers.ON_THE_HEAD,
        own_host=partial(_serve_own_host, own, own / "runners", root / "head-hooks", variables, socket_path),
        extensions=head_parts.extensions(root, {"PACKHORSE_SYSTEM_DIR": str(root)}, address),
    )


def _own_keys(folder: Path, names: list[str]) -> tls.Keys:
    return tls.own_keys(folder, [host_name(), socket.gethostname(), "localhost", "127.0.0.1", *names])


def _new_cluster(folder: Path, settings: Settings, netmask: str) -> ClusterRecord:
    registrations = folder / "ServiceRegistration"
    registrations.mkdir(exist_ok=True)
    variables = {
        "CCP_CLUSTER_NAME": host_name(),
        "CCP_MPI_NETMASK": netmask,
        "CCP_SERVICEREGISTRATION_PATH": text.escape(str(registrations)),
        "WCF_NETWORKPREFIX": "Enterprise",
    }
    return ClusterRecord(settings=settings, env=variables)


async def _serve_own_host(
    folder: Path, sockets: Path, job_files: Path, variables: dict[str, str], socket_path: str, wanted: asyncio.Event
) -> None:
    """The node manager inside a head, which runs the head's hooks. It offers nothing, and the scheduler knows that."""
    if not any((folder / "spools").glob("*")):
        await wanted.wait()
    from packhorse.daemons import node

    hardware = Hardware((Core(0, 0, ()),), 0)
    config = node.NodeConfig(
        name=HEAD_HOST, hardware=hardware, folder=folder, sockets=sockets, job_files=job_files, variables=variables
    )
    while True:
        try:
            await node.serve(config, socket_path, asyncio.Event())
        except OSError as error:  # A full disk must not end the head.
            log.error("cannot run the head's hooks: %s", error)
            await asyncio.sleep(5)

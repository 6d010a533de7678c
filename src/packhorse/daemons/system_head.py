"""Puts together the head of a system-wide cluster."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from packhorse.client import endpoints
from packhorse.client.home import open_socket_path, system_folder
from packhorse.daemons.setups import HeadSetup
from packhorse.system.host_names import host_name

if TYPE_CHECKING:
    from packhorse.head.server import HeadConfig


def head_config(folder: Path, setup: HeadSetup) -> "HeadConfig":
    from packhorse.client.machines import is_on_network
    from packhorse.daemons import wiring
    from packhorse.daemons.head_parts import EXTENSIONS
    from packhorse.head import server
    from packhorse.head.auth import tls
    from packhorse.model.spec.settings import Settings

    names = wiring.own_names(*(host for host, _ in endpoints.addresses(setup.address)))
    settings = Settings(
        administrator_groups=("packhorse-admin",), operator_groups=("packhorse-operator",), fair_share=True
    )
    socket_path, own = open_socket_path(system_folder())[0], folder / "hooks"
    # The head's hooks call it with their token, by an address that is sure to be this machine's.
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(setup.listen[0], setup.listen[0])
    address = setup.address if setup.site_keys else endpoints.show_address((host, setup.listen[1]))
    variables = {"CCP_DATA": str(folder.parent), "CCP_SCHEDULER": address}
    return server.HeadConfig(
        name=host_name(),
        folder=folder,
        network_file_system=is_on_network(str(folder)),
        socket_path=socket_path,
        own_host=partial(
            wiring.serve_own_host, own, own / "runners", folder.parent / "head-hooks", variables, socket_path
        ),
        extensions=EXTENSIONS,
        listen=setup.listen,
        address=setup.address,
        keys=tls.site_keys(*setup.site_keys) if setup.site_keys else tls.own_keys(folder, names),
        defaults=wiring.new_cluster(folder.parent, settings, "0.0.0.0/0.0.0.0"),
    )

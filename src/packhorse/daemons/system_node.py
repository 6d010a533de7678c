"""The node manager of a system-wide cluster."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from packhorse.daemons.setups import NodeSetup
from packhorse.model.errors import Unauthenticated

if TYPE_CHECKING:
    from asyncio import Event


async def serve_node(folder: Path, setup: NodeSetup, stop: "Event | None" = None) -> None:
    from packhorse.client import trust
    from packhorse.daemons import wiring
    from packhorse.node import nvml

    if sys.platform == "win32":
        from packhorse.daemons import windows_node
        from packhorse.node.windows import machine
    else:
        from packhorse.node.posix import machine

    node = wiring.NodeConfig(
        name=setup.name,
        hardware=machine.hardware(setup.cores, gpus=nvml.offered(setup.gpus)),
        folder=folder,
        sockets=folder / "runners",
        job_files=folder.parent / "jobs",
        variables={"CCP_DATA": str(folder.parent), "CCP_SCHEDULER": setup.head},
        groups=setup.groups,
        remote=setup.remote,
    )
    link = wiring.RemoteHead(setup.head, trust.context_for(setup.authority), setup.credential)
    stop = stop or wiring.stop_on_signal()
    if sys.platform == "win32":
        await windows_node.serve(node, link, setup.mapped_users, stop)
        return
    try:
        await wiring.serve_node(node, link, stop)
    except* Unauthenticated:
        from packhorse.node.posix.teardown import end_everything

        end_everything(node.folder, node.sockets)  # No head will ever tell these tasks to stop.
        raise

"""`packhorse head`: the head of a system-wide cluster."""

import socket
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec
from msgspec import Struct

from packhorse.cli import system
from packhorse.cli.options import listen_address, scheduler_named, scheduler_option, seconds
from packhorse.client import endpoints
from packhorse.client.calls import Client
from packhorse.client.files import write_private
from packhorse.client.home import host_name, open_socket_path, system_folder
from packhorse.model.errors import (
    PackhorseError,
    WrongState,
)
from packhorse.model.states import TokenKind

if TYPE_CHECKING:
    from packhorse.head.server import HeadConfig

_ADDRESS_FILE = "head.address"
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class HeadSetup(Struct):
    address: str
    """What nodes and users call the head."""
    listen: tuple[str, int]
    site_keys: tuple[str, str, str] | None = None


@click.command()
@click.option("--listen", metavar="HOST:PORT", type=listen_address, help="Where to serve HTTPS. [default: 0.0.0.0:443]")
@click.option("--address", metavar="HOST[:PORT]", help="What nodes call this head, if not its full host name.")
@click.option("--certificate", type=_FILE, help="The site's certificate, with its chain, instead of one of its own.")
@click.option("--key", type=_FILE, help="That certificate's key.")
@click.option("--authority", type=_FILE, help="The certificate that signs it. Tokens pin this one.")
@click.option("--restore", metavar="BACKUP", type=_FILE, help="Set up from a backup rather than afresh.")
@system.setup_only_option
def head(
    listen: tuple[str, int] | None,
    address: str | None,
    certificate: Path | None,
    key: Path | None,
    authority: Path | None,
    restore: Path | None,
    setup_only: bool,
) -> None:
    """Run a system-wide head. The first run sets it up, and prints the command that joins a node.

    The options are remembered. Its state is in /var/lib/packhorse, or in PACKHORSE_SYSTEM_DIR.
    """
    from packhorse.head import archive, tls

    site_keys = tuple(str(path.absolute()) for path in (certificate, key, authority) if path)
    if len(site_keys) not in (0, 3):
        raise click.UsageError("--certificate, --key and --authority go together.")
    if site_keys:
        tls.site_keys(*site_keys)
    if address:
        endpoints.remote_address(address)  # A bad one is refused before anything is made.
    folder = system.claim("head")
    if restore:
        if folder.exists():
            raise WrongState(f"{folder} holds a head. Move it aside before you restore another.")
        archive.restore(restore, folder)
    folder.mkdir(0o700, exist_ok=True)
    old = system.load(folder / "head.json", HeadSetup)
    listen = listen or (old.listen if old else ("0.0.0.0", endpoints.DEFAULT_PORT))
    if old and not (site_keys or old.site_keys or (folder / "authority.crt").exists()):
        raise PackhorseError(f"{folder}/authority.crt is missing, and no node would trust a new one. Restore a copy.")
    host = socket.getfqdn() if listen[0] in ("0.0.0.0", "::") else listen[0]
    if address:
        address = address.strip().lower().removeprefix("https://").rstrip("/")
        address = address if address.rpartition(":")[2].isdigit() and ":" in address else f"{address}:{listen[1]}"
    address = address or (old.address if old and old.listen == listen else endpoints.show_address((host, listen[1])))
    setup = HeadSetup(
        address, listen, (site_keys[0], site_keys[1], site_keys[2]) if site_keys else old.site_keys if old else None
    )
    system.run(_serve_head(folder, setup, old, setup_only))


async def _serve_head(folder: Path, setup: HeadSetup, old: HeadSetup | None, setup_only: bool) -> None:
    from packhorse.cli import services
    from packhorse.head import server
    from packhorse.head.access_routes import JOIN_TOKEN_SECONDS

    config, stop = _head_config(folder, setup), services.stop_on_signal()
    if old is None:
        async with server.opened(config) as site:
            token = await site.callers.issue(TokenKind.JOIN, "setup", JOIN_TOKEN_SECONDS)
    elif setup_only:
        async with server.opened(config):
            pass  # Whatever would keep the service from starting is best said now.
    if setup != old:
        write_private(folder / "head.json", msgspec.json.encode(setup))
    if _published_address() != setup.address:
        write_private(published := folder.parent / _ADDRESS_FILE, setup.address.encode())
        published.chmod(0o644)
    if old is None:
        print("The head is set up. For the next hour, this joins a node:", file=sys.stderr)
        print(_join_command(setup.address, token), flush=True)
    if not setup_only:
        services.allow_more_descriptors()
        await server.serve(config, stop)


def _head_config(folder: Path, setup: HeadSetup) -> "HeadConfig":
    from packhorse.cli import services
    from packhorse.cli.head_parts import EXTENSIONS
    from packhorse.client.personal import is_on_network
    from packhorse.head import server, tls
    from packhorse.model.settings import Settings

    names = services.own_names((endpoints.remote_address(setup.address) or setup.listen)[0])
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
            services.serve_own_host, own, own / "runners", folder.parent / "head-hooks", variables, socket_path
        ),
        extensions=EXTENSIONS,
        listen=setup.listen,
        address=setup.address,
        keys=tls.site_keys(*setup.site_keys) if setup.site_keys else tls.own_keys(folder, names),
        defaults=services.new_cluster(folder.parent, settings, "0.0.0.0/0.0.0.0"),
    )


@click.command("join")
@click.option(
    "--expires", metavar="TIME", type=seconds, default="1h", show_default=True, help="How long it admits nodes."
)
@scheduler_option
def join_token(expires: float) -> None:
    """Print the command that joins nodes."""
    endpoint = endpoints.find(scheduler_named())
    address = endpoint.headers["Host"] if "Authorization" in endpoint.headers else _published_address()
    print(_join_command(address or "HEAD", Client(endpoint).create_join_token(expires)))


def _published_address() -> str | None:
    """What nodes call the head on this machine. Administrators other than root cannot read its own folder."""
    try:
        return Path(system_folder(), _ADDRESS_FILE).read_text()
    except FileNotFoundError:
        return None


def _join_command(address: str, token: str) -> str:
    return f"echo {token} | packhorse join {address}"  # `echo` is built into shells, so no process list shows it.

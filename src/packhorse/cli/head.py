"""`packhorse head`: the head of a system-wide cluster."""

import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from packhorse.cli import options
from packhorse.cli.options import read_token, scheduler_named, scheduler_option
from packhorse.client import discovery, endpoints
from packhorse.client.calls import Client
from packhorse.client.home import system_folder
from packhorse.daemons import services
from packhorse.daemons.services import HeadSetup
from packhorse.model.errors import PackhorseError, WrongState
from packhorse.model.spec.states import TokenKind
from packhorse.system.files import read_json, write_private
from packhorse.system.limits import allow_more_descriptors

if TYPE_CHECKING:
    from sqlalchemy import URL


_ADDRESS_FILE = "head.address"
_ALL_REVOKED = (
    "The head is restored. This machine does not know which tokens were revoked since the backup, so all of them are. "
    "Users need new tokens, and each node must join again."
)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.option(
    "--listen", metavar="HOST:PORT", type=options.listen_address, help="Where to serve HTTPS. [default: 0.0.0.0:443]"
)
@click.option("--address", metavar="HOST[:PORT],...", help="What nodes call the heads, if not this one's full name.")
@click.option("--database", metavar="URL|-", help="Keep the cluster in PostgreSQL. With -, read the URL from input.")
@click.option("--certificate", type=_FILE, help="The site's certificate, with its chain, instead of one of its own.")
@click.option("--key", type=_FILE, help="That certificate's key.")
@click.option("--authority", type=_FILE, help="The certificate that signs it. Tokens pin this one.")
@click.option("--restore", metavar="BACKUP", type=_FILE, help="Set up from a backup rather than afresh.")
@options.setup_only_option
def head(
    listen: tuple[str, int] | None,
    address: str | None,
    database: str | None,
    certificate: Path | None,
    key: Path | None,
    authority: Path | None,
    restore: Path | None,
    setup_only: bool,
) -> None:
    """Run a system-wide head. The first run sets it up, and prints the command that joins a node.

    The options are remembered. Its state is in /var/lib/packhorse, or in PACKHORSE_SYSTEM_DIR.
    With --database, it moves its cluster into an empty database, or becomes a standby of the cluster there.
    """
    from packhorse.daemons import event_loop
    from packhorse.head import backup, shared_database
    from packhorse.head.auth import tls

    site_keys = tuple(str(path.absolute()) for path in (certificate, key, authority) if path)
    if len(site_keys) not in (0, 3):
        raise click.UsageError("--certificate, --key and --authority go together.")
    if site_keys:
        tls.site_keys(*site_keys)
    if address:
        endpoints.addresses(address)  # A bad one is refused before anything is made.
    url = _database_url(database) if database is not None else None
    stored_keys = shared_database.keys_in(url) if url else {}
    if restore and stored_keys:
        raise WrongState("That database holds a cluster. A backup is restored only into an empty one.")
    folder = services.claim("head")
    rejoin = False
    if restore:
        if folder.exists():
            raise WrongState(f"{folder} holds a head. Move it aside before you restore another.")
        rejoin = not backup.restore(restore, folder)
    folder.mkdir(0o700, exist_ok=True)
    old = read_json(folder / "head.json", HeadSetup)
    if url and stored_keys:
        if not (old or site_keys or "authority.crt" in stored_keys):
            raise click.UsageError(
                "That cluster uses the site's certificates. Add --certificate, --key and --authority."
            )
        shared_database.share(folder, url, stored_keys, set_up=old is not None)
    listen = listen or (old.listen if old else ("0.0.0.0", endpoints.DEFAULT_PORT))
    if old and not (site_keys or old.site_keys or (folder / "authority.crt").exists()):
        raise PackhorseError(f"{folder}/authority.crt is missing, and no node would trust a new one. Restore a copy.")
    host = socket.getfqdn() if listen[0] in ("0.0.0.0", "::") else listen[0]
    if address:
        address = ",".join(_with_port(each, listen[1]) for each in address.replace(",", " ").split())
    address = address or (old.address if old and old.listen == listen else endpoints.show_address((host, listen[1])))
    kept_keys = old.site_keys if old else None
    setup = HeadSetup(address, listen, (site_keys[0], site_keys[1], site_keys[2]) if site_keys else kept_keys)
    event_loop.run(_serve_head(folder, setup, old, None if stored_keys else url, setup_only, rejoin))


def _database_url(given: str) -> "URL":
    from packhorse.store import postgres

    url = postgres.parse(read_token("Database URL") if given == "-" else given)
    if given != "-" and (url.password or "password" in url.query):
        print("Note: other users can read a command line. `--database -` keeps a password out of it.", file=sys.stderr)
    return url


def _with_port(name: str, port: int) -> str:
    name = name.lower().removeprefix("https://").rstrip("/")
    return name if ":" in name and name.rpartition(":")[2].isdigit() else f"{name}:{port}"


async def _serve_head(
    folder: Path, setup: HeadSetup, old: HeadSetup | None, destination: "URL | None", setup_only: bool, rejoin: bool
) -> None:
    """`destination` is an empty database that the cluster is to move to. With `rejoin`, no node has a credential."""
    from packhorse.daemons.event_loop import stop_on_signal
    from packhorse.daemons.head import system_wide
    from packhorse.head import server, shared_database
    from packhorse.head.api.access_routes import JOIN_TOKEN_SECONDS
    from packhorse.head.auth.revocations import RevocationLog

    config, stop = system_wide(folder, setup), stop_on_signal()
    shared, token = shared_database.url_of(folder), ""
    if rejoin or (old is None and not shared):
        async with server.opened(config) as site:
            token = await site.callers.issue(TokenKind.JOIN, "setup", JOIN_TOKEN_SECONDS)
    elif setup_only and not (shared or destination):
        async with server.opened(config):
            pass  # Whatever would keep the service from starting is best said now.
    if destination:
        left = shared_database.move_in(folder, destination, network_file_system=config.network_file_system)
        RevocationLog(folder).discard()
        if old:
            print(f"The cluster is now in PostgreSQL. {left} is no longer used.", file=sys.stderr)
        else:
            left.unlink()
    if setup != old:
        write_private(folder / "head.json", msgspec.json.encode(setup))
    if (shared or destination) and not (mark := folder.parent / endpoints.SHARED_MARK).exists():
        mark.touch()
    if _published_address() != setup.address:
        write_private(published := folder.parent / _ADDRESS_FILE, setup.address.encode())
        published.chmod(0o644)
    if old is None and shared:
        print("The head is set up, as one more for the cluster in that database.", file=sys.stderr)
    elif token:
        news = _ALL_REVOKED if rejoin else "The head is set up."
        print(f"{news} For the next hour, this joins a node:", file=sys.stderr)
        print(_join_command(setup.address, token), flush=True)
    if not setup_only:
        allow_more_descriptors()
        await server.serve(config, stop)


@click.command("join")
@click.option(
    "--expires", metavar="TIME", type=options.seconds, default="1h", show_default=True, help="How long it admits nodes."
)
@scheduler_option
def join_token(expires: float) -> None:
    """Print the command that joins nodes."""
    endpoint = discovery.find(scheduler_named())
    print(_join_command(address_of(endpoint) or "HEAD", Client(endpoint).create_join_token(expires)))


def address_of(endpoint: endpoints.Endpoint) -> str | None:
    """Where a system-wide head serves HTTPS. With standbys, it is a list."""
    return endpoint.headers["Host"] if "Authorization" in endpoint.headers else _published_address()


def _published_address() -> str | None:
    """What nodes call the head on this machine. Administrators other than root cannot read its own folder."""
    try:
        return Path(system_folder(), _ADDRESS_FILE).read_text()
    except FileNotFoundError:
        return None


def _join_command(address: str, token: str) -> str:
    return f"echo {token} | packhorse join {address}"  # `echo` is built into shells, so no process list shows it.

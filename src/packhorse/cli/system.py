"""`packhorse head` and `packhorse join`: the two services of a system-wide cluster. Both run in the foreground."""

import fcntl
import os
import socket
import sys
from collections.abc import Coroutine
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
import msgspec
from msgspec import Struct

from packhorse.cli.options import listen_address, read_token, scheduler_named, scheduler_option, seconds
from packhorse.cli.sessions import sessions
from packhorse.client import endpoints
from packhorse.client.calls import Client
from packhorse.client.files import write_private
from packhorse.client.home import host_name, open_socket_path, system_folder
from packhorse.model import api
from packhorse.model.errors import (
    InvalidRequest,
    PackhorseError,
    Unauthenticated,
    Unavailable,
    WrongCertificate,
    WrongState,
)
from packhorse.model.gpus import AUTOMATIC, declaration
from packhorse.model.messages import PROTOCOL_VERSION
from packhorse.model.states import TokenKind
from packhorse.model.tokens import TokenParts
from packhorse.model.values import GroupName, NodeName

if TYPE_CHECKING:
    from packhorse.head.server import HeadConfig

Saved = TypeVar("Saved", bound=Struct)

_ADDRESS_FILE = "head.address"
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_setup_only_option = click.option("--setup-only", is_flag=True, help="Stop once it is set up; a service then runs it.")


class HeadSetup(Struct):
    address: str
    """What nodes and users call the head."""
    listen: tuple[str, int]
    site_keys: tuple[str, str, str] | None = None


class NodeSetup(Struct):
    head: str
    authority: str
    credential: str
    name: str
    cores: int | None
    groups: list[str]
    remote: bool
    gpus: str = AUTOMATIC


@click.command()
@click.option("--listen", metavar="HOST:PORT", type=listen_address, help="Where to serve HTTPS. [default: 0.0.0.0:443]")
@click.option("--address", metavar="HOST[:PORT]", help="What nodes call this head, if not its full host name.")
@click.option("--certificate", type=_FILE, help="The site's certificate, with its chain, instead of one of its own.")
@click.option("--key", type=_FILE, help="That certificate's key.")
@click.option("--authority", type=_FILE, help="The certificate that signs it. Tokens pin this one.")
@click.option("--restore", metavar="BACKUP", type=_FILE, help="Set up from a backup rather than afresh.")
@_setup_only_option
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
    folder = _claim("head")
    if restore:
        if folder.exists():
            raise WrongState(f"{folder} holds a head. Move it aside before you restore another.")
        archive.restore(restore, folder)
    folder.mkdir(0o700, exist_ok=True)
    old = _load(folder / "head.json", HeadSetup)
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
    _run(_serve_head(folder, setup, old, setup_only))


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
        keys=tls.site_keys(*setup.site_keys) if setup.site_keys else tls.own_keys(folder, names),
        defaults=services.new_cluster(folder.parent, settings, "0.0.0.0/0.0.0.0"),
    )


@click.command()
@click.argument("address", metavar="[HEAD]", required=False)
@click.option("--name", help="The node's name, if not its host name.")
@click.option("--cores", metavar="C", type=click.IntRange(1, 4096), help="Cores to offer, if not the physical ones.")
@click.option("--gpus", metavar="N|IDS|auto", type=declaration, help="GPUs to offer, if not all that the driver finds.")
@click.option("--group", "groups", multiple=True, help="A node group to be in. May be repeated.")
@click.option("--remote", is_flag=True, help="Allow it InactivityCountAzure missed heartbeats.")
@_setup_only_option
def join(
    address: str | None,
    name: str | None,
    cores: int | None,
    gpus: str | None,
    groups: tuple[str, ...],
    remote: bool,
    setup_only: bool,
) -> None:
    """Run this machine as a node. With HEAD, first join that head with the join token on standard input.

    A node that has joined ignores the token, so the same command can run at every boot.
    """
    folder = _claim("node")
    path, groups = folder / "node.json", tuple(group.strip() for group in groups)
    setup = _load(path, NodeSetup)
    remote_address = address and (endpoints.remote_address(address) or (address.lower(), endpoints.DEFAULT_PORT))
    if remote_address and not (setup and _is_still_joined(setup, remote_address)):
        setup = _join(remote_address, (name or host_name()).lower(), list(groups), remote)
    elif setup is None:
        raise WrongState("This machine has not joined a head. `packhorse token join` on the head prints the command.")
    elif (
        (name or setup.name).lower() != setup.name
        or list(groups or setup.groups) != setup.groups
        or remote > setup.remote
    ):
        raise WrongState(f"This machine has joined as {setup.name}. `packhorse node modify` changes a node that has.")
    setup.cores, setup.gpus = cores or setup.cores, gpus or setup.gpus
    if setup != _load(path, NodeSetup):
        folder.mkdir(0o700, exist_ok=True)
        write_private(path, msgspec.json.encode(setup))
    if not setup_only:
        _run(_serve_node(folder, setup))


def _is_still_joined(setup: NodeSetup, address: tuple[str, int]) -> bool:
    if setup.head != endpoints.show_address(address):
        return False
    try:
        Client(endpoints.RemoteEndpoint(address, setup.credential), retry_seconds=0).identity()
    except PackhorseError as error:  # A node may not ask who it is, and a head that is down will be waited for.
        return not isinstance(error, Unauthenticated | WrongCertificate)
    return True


def _join(address: tuple[str, int], name: str, groups: list[str], remote: bool) -> NodeSetup:
    try:
        msgspec.convert((name, groups), tuple[NodeName, list[GroupName]])
    except msgspec.ValidationError:
        raise InvalidRequest(
            "A node's name is up to 63 letters, digits, dots, dashes and underscores, "
            "and a group's is up to 64 characters without a comma."
        ) from None
    token = TokenParts.parse(read_token("Join token"))
    if token is None:
        raise InvalidRequest("Wrong token: standard input holds none. `packhorse token join` on the head makes one.")
    try:
        client = Client(endpoints.RemoteEndpoint(address, token.text))
        authority = _authority(address, token)  # First, since a failure after the join would leave the name taken.
        credential = client.join(api.Join(name=name, version=PROTOCOL_VERSION))
    except Unauthenticated as error:
        cause = str(error).partition(" `")[0]
        raise InvalidRequest(f"Wrong token. {cause} `packhorse token join` on the head makes a new one.") from None
    print(f"Joined {endpoints.show_address(address)} as {name}.", file=sys.stderr)
    return NodeSetup(endpoints.show_address(address), authority, credential, name, None, groups, remote)


def _authority(address: tuple[str, int], token: TokenParts) -> str:
    from packhorse.client import trust

    try:
        return trust.pinned_authority(address, token)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "") or error
        raise Unavailable(f"Cannot reach the head at {endpoints.show_address(address)}: {cause}.") from None


async def _serve_node(folder: Path, setup: NodeSetup) -> None:
    from packhorse.cli import services
    from packhorse.client import trust
    from packhorse.node import nvml
    from packhorse.node.posix import machine

    node = services.Node(
        name=setup.name,
        hardware=machine.hardware(setup.cores, gpus=nvml.offered(setup.gpus)),
        folder=folder,
        sockets=folder / "runners",
        job_files=folder.parent / "jobs",
        variables={"CCP_DATA": str(folder.parent), "CCP_SCHEDULER": setup.head},
        groups=setup.groups,
        remote=setup.remote,
    )
    link = services.RemoteHead(setup.head, trust.context_for(setup.authority), setup.credential)
    try:
        await services.serve_node(node, link, services.stop_on_signal())
    except* Unauthenticated:
        from packhorse.node.posix.teardown import end_everything

        end_everything(node.folder, node.sockets)  # No head will ever tell these tasks to stop.
        raise


@click.command("join")
@click.option(
    "--expires", metavar="TIME", type=seconds, default="1h", show_default=True, help="How long it admits nodes."
)
@scheduler_option
def join_token(expires: float) -> None:
    """Print the command that joins nodes."""
    endpoint = endpoints.find(scheduler_named())
    address = endpoint.headers["Host"] if isinstance(endpoint, endpoints.RemoteEndpoint) else _published_address()
    print(_join_command(address or "HEAD", Client(endpoint).create_join_token(expires)))


@click.command()
@click.argument("service", type=click.Choice(["head", "node"]))
def unit(service: str) -> None:
    """Print the systemd unit file for a head or a node."""
    template = files("packhorse.cli").joinpath(f"units/packhorse-{service}.service").read_text()
    print(template.replace("/usr/bin/python3", sys.executable), end="")


def _published_address() -> str | None:
    """What nodes call the head on this machine. Administrators other than root cannot read its own folder."""
    try:
        return Path(system_folder(), _ADDRESS_FILE).read_text()
    except FileNotFoundError:
        return None


def _join_command(address: str, token: str) -> str:
    return f"echo {token} | packhorse join {address}"  # `echo` is built into shells, so no process list shows it.


def _claim(service: str) -> Path:
    """The service's folder, once it is certain that no other process runs the service and no user could tamper."""
    root = Path(system_folder())
    try:
        if not root.exists():
            root.mkdir(parents=True)
            root.chmod(0o755)
        status = root.stat()
        if status.st_uid != os.getuid() or status.st_mode & 0o022:
            raise WrongState(f"{root} must belong to this account, and be writable by no other.")
        lock = os.open(root / f"{service}.lock", os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise WrongState(f"A {service} is already running in {root}.") from None
    except PermissionError:
        raise WrongState(f"Cannot write to {root}. Run this as root, or set PACKHORSE_SYSTEM_DIR.") from None
    return root / service


def _load(path: Path, kind: type[Saved]) -> Saved | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise PackhorseError(f"{path} is damaged: {error}.") from None


def _run(service: Coroutine[Any, Any, None]) -> None:
    import uvloop

    from packhorse.cli import services

    services.start_logging()
    try:
        uvloop.run(service)
    except ExceptionGroup as group:
        known, unknown = group.split(PackhorseError)
        if known is None or unknown:
            raise
        error: Exception = known
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None


COMMANDS = (head, join, unit, sessions)

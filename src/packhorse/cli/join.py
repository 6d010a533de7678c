"""`packhorse join`: the node manager of a system-wide cluster."""

import sys
import time

import click
import msgspec

from packhorse.cli.options import WholeNumber, read_token, setup_only_option
from packhorse.client import endpoints
from packhorse.client.calls import Client
from packhorse.client.remote import active_head, endpoint_for
from packhorse.client.transport import cause_of
from packhorse.client.wire import trust
from packhorse.daemons import services
from packhorse.daemons.services import NOT_JOINED, NodeSetup
from packhorse.model import api
from packhorse.model.errors import (
    InvalidRequest,
    PackhorseError,
    Unauthenticated,
    Unavailable,
    WrongCertificate,
    WrongState,
)
from packhorse.model.protocol.gpus import declaration
from packhorse.model.protocol.messages import PROTOCOL_VERSION
from packhorse.model.spec.values import GroupName, NodeName
from packhorse.model.tokens import TokenParts
from packhorse.system.files import read_json, write_private
from packhorse.system.host_names import host_name

_STARTING_SECONDS = 20


@click.command()
@click.argument("address", metavar="[HEAD[,HEAD...]]", required=False)
@click.option("--name", help="The node's name, if not its host name.")
@click.option("--cores", metavar="C", type=WholeNumber(1, 4096), help="Cores to offer, if not the physical ones.")
@click.option("--gpus", metavar="N|IDS|auto", type=declaration, help="GPUs to offer, if not all that the driver finds.")
@click.option("--group", "groups", multiple=True, help="A node group to be in. May be repeated.")
@click.option("--remote", is_flag=True, help="Allow it InactivityCountAzure missed heartbeats.")
@click.option(
    "--map-user",
    "mapped_users",
    metavar="USER",
    multiple=True,
    help="On Windows, run this user's jobs under the node manager's own account. May be repeated; '' maps nobody.",
)
@setup_only_option
def join(
    address: str | None,
    name: str | None,
    cores: int | None,
    gpus: str | None,
    groups: tuple[str, ...],
    remote: bool,
    mapped_users: tuple[str, ...],
    setup_only: bool,
) -> None:
    """Run this machine as a node. With HEAD, first join that head with the join token on standard input.

    A node that has joined ignores the token, so the same command can run at every boot, or give it a new list of heads.
    """
    if mapped_users and sys.platform != "win32":
        raise click.UsageError("--map-user is for Windows. On Linux, every job runs under its user's own account.")
    folder = services.claim("node")
    path, groups = folder / "node.json", tuple(group.strip() for group in groups)
    setup = read_json(path, NodeSetup)
    heads = endpoints.addresses(address) if address else []
    if heads and not (setup and _is_still_joined(setup, heads)):
        setup = _join(heads, (name or host_name()).lower(), list(groups), remote)
    elif setup is None:
        raise WrongState(NOT_JOINED)
    elif (
        (name or setup.name).lower() != setup.name
        or list(groups or setup.groups) != setup.groups
        or remote > setup.remote
    ):
        raise WrongState(f"This machine has joined as {setup.name}. `packhorse node modify` changes a node that has.")
    setup.head = endpoints.show_addresses(heads) or setup.head
    setup.cores, setup.gpus = cores or setup.cores, gpus or setup.gpus
    if mapped_users:
        setup.mapped_users = sorted({user.strip().lower() for user in mapped_users} - {""})
    if setup != read_json(path, NodeSetup):
        folder.mkdir(0o700, exist_ok=True)
        write_private(path, msgspec.json.encode(setup))
    if not setup_only:
        from packhorse.daemons import event_loop, node

        event_loop.run(node.serve_system_wide(folder, setup))


def _is_still_joined(setup: NodeSetup, heads: list[endpoints.Address]) -> bool:
    """A node's credential holds the pin of its own cluster, and so is sent to no other."""
    try:
        Client(endpoint_for(heads, setup.credential), retry_seconds=0).identity()
    except Unavailable:  # A head that it knows will be waited for.
        return not set(heads).isdisjoint(endpoints.addresses(setup.head))
    except PackhorseError as error:  # A node may not ask who it is.
        return not isinstance(error, Unauthenticated | WrongCertificate)
    return True


def _join(heads: list[endpoints.Address], name: str, groups: list[str], remote: bool) -> NodeSetup:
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
    if len(heads) == 1:  # Of several, the active one is waited for anyway.
        _await_start(heads[0])
    try:
        client = Client(endpoint_for(heads, token.text))
        # First, since a failure after the join would leave the name taken.
        authority = _authority(active_head(heads), token)
        credential = client.join(api.Join(name=name, version=PROTOCOL_VERSION))
    except Unauthenticated as error:
        cause = str(error).partition(" `")[0]
        raise InvalidRequest(f"Wrong token. {cause} `packhorse token join` on the head makes a new one.") from None
    print(f"Joined {endpoints.show_addresses(heads)} as {name}.", file=sys.stderr)
    return NodeSetup(endpoints.show_addresses(heads), authority, credential, name, None, groups, remote)


def _await_start(head: endpoints.Address) -> None:
    """A head that is starting refuses connections. Any other trouble is for the join itself to report."""
    deadline, news = time.monotonic() + _STARTING_SECONDS, f"Waiting for the head at {endpoints.show_address(head)}."
    while time.monotonic() < deadline:
        try:
            trust.probe(head)
        except ConnectionRefusedError:
            if news:
                print(news, file=sys.stderr)
            news = ""
            time.sleep(0.2)
            continue
        except (OSError, UnicodeError):
            pass
        return


def _authority(address: endpoints.Address, token: TokenParts) -> str:
    try:
        return trust.pinned_authority(address, token)
    except (OSError, UnicodeError) as error:
        raise Unavailable(f"Cannot reach the head at {endpoints.show_address(address)}: {cause_of(error)}.") from None

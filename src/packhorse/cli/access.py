"""`packhorse login`, `logout`, `token`, `audit` and `backup`."""

from collections import deque
from pathlib import Path

import click

from packhorse.cli import display
from packhorse.cli.head import join_token
from packhorse.cli.options import WholeNumber, connect, json_option, print_json, read_token, scheduler_option, seconds
from packhorse.client import logins
from packhorse.model.api import TokenInfo
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.grammar import show_moment
from packhorse.system.files import write_private


@click.command()
@click.argument("head", metavar="HEAD[:PORT]")
def login(head: str) -> None:
    """Save a token for a head, and make that head the default. The token is asked for, or read from standard input."""
    if not (given := read_token("Token")):
        raise InvalidRequest("Standard input holds no token. `packhorse token create` on the head makes one.")
    address, identity = logins.log_in(head, given)
    print(f"Logged in to {address} as {identity.user}, with the role {identity.role}.")


@click.command()
@click.argument("head", metavar="[HEAD[:PORT]]", required=False)
def logout(head: str | None) -> None:
    """Forget a saved login; by default, the latest. The token stays valid until it is revoked."""
    print(f"Logged out of {logins.log_out(head)}.")


@click.group()
def token() -> None:
    """Manage tokens for calls over HTTPS."""


@token.command("create")
@click.argument("user", default="")
@click.option("--expires", metavar="TIME", type=seconds, default="90d", show_default=True, help="How long it lasts.")
@scheduler_option
def create_token(user: str, expires: float) -> None:
    """Print a new token for USER, by default yourself, and nothing else."""
    print(connect().create_token(user, expires))


@token.command("list")
@json_option
@scheduler_option
def list_tokens(as_json: bool) -> None:
    """List your tokens; for an administrator, all."""
    tokens = connect().tokens()
    if as_json:
        print_json(tokens)
    else:
        display.print_table(["Id", "Kind", "For", "Made", "Expires"], map(_token_row, tokens))


def _token_row(info: TokenInfo) -> list[object]:
    expires = info.expire_time and show_moment(info.expire_time)
    return [info.id, info.kind, info.user, show_moment(info.create_time), expires]


@token.command("expire")
@click.argument("token_id", metavar="ID")
@click.option("--in", "delay", metavar="TIME", type=seconds, default="0", help="After this long, rather than now.")
@scheduler_option
def expire_token(token_id: str, delay: float) -> None:
    """Bring a token's expiry forward."""
    connect().expire_token(token_id, delay)


@token.command("revoke")
@click.argument("token_id", metavar="ID")
@scheduler_option
def revoke_token(token_id: str) -> None:
    """Delete a token."""
    connect().revoke_token(token_id)


@click.command()
@click.option("--limit", type=WholeNumber(1, 10**9), default=100, show_default=True, help="How many of the latest.")
@json_option
@scheduler_option
def audit(limit: int, as_json: bool) -> None:
    """List administrative requests."""
    entries = list(deque(connect().audit(), limit))
    if as_json:
        print_json(entries)
    else:
        display.print_table(
            ["Time", "User", "Request"], ([show_moment(each.time), each.user, each.action] for each in entries)
        )


@click.command()
@click.argument("path", metavar="FILE", type=click.Path(dir_okay=False, path_type=Path))
@scheduler_option
def backup(path: Path) -> None:
    """Copy the head's whole state while it runs. FILE then holds the cluster's keys too."""
    write_private(path, connect().backup())


token.add_command(join_token)

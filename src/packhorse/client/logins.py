"""The tokens that `packhorse login` has saved, by head. The last one saved is the default."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec import Struct

from packhorse.client import endpoints, remote
from packhorse.client.calls import Client
from packhorse.client.home import logins_file
from packhorse.model.api import Identity
from packhorse.model.errors import NotFound
from packhorse.system.files import read_json, write_private


class Login(Struct):
    user: str
    token: str


def saved() -> dict[str, Login]:
    return read_json(Path(logins_file()), dict[str, Login], "Remove it, and log in again.") or {}


def token_for(heads: Sequence[endpoints.Address]) -> str:
    login = saved().get(_naming(heads))
    return login.token if login else ""


def _naming(heads: Sequence[endpoints.Address]) -> str:
    """The latest of the saved logins that names one of these heads, which may be part of a list, or ""."""
    names = set(map(endpoints.show_address, heads))
    return next((login for login in reversed(saved()) if names.intersection(login.split(","))), "")


def save(address: str, login: Login | None) -> None:
    """With None, forget the login for that head."""
    logins = {other: kept for other, kept in saved().items() if other != address}
    os.makedirs(os.path.dirname(logins_file()), 0o700, exist_ok=True)
    write_private(Path(logins_file()), msgspec.json.encode(logins | ({address: login} if login else {})))


def log_in(head: str, token: str) -> tuple[str, Identity]:
    """Check a token with its head, and save it."""
    heads = endpoints.addresses(head)
    with closing(Client(remote.endpoint_for(heads, token))) as client:
        identity = client.identity()
    save(endpoints.show_addresses(heads), Login(identity.user, token.strip()))
    return endpoints.show_addresses(heads), identity


def log_out(head: str | None) -> str:
    heads = endpoints.addresses(head) if head else []
    address = _naming(heads) if heads else next(reversed(saved()), "")
    if not address:
        raise NotFound(f"There is no saved login{f' for {endpoints.show_addresses(heads)}' if heads else ''}.")
    save(address, None)
    return address

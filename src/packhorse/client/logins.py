"""The tokens that `packhorse login` has saved, by head. The last one saved is the default."""

import os
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec import Struct

from packhorse.client import endpoints
from packhorse.client.calls import Client
from packhorse.client.files import write_private
from packhorse.client.home import Home
from packhorse.model.api import Identity
from packhorse.model.errors import NotFound, PackhorseError


class Login(Struct):
    user: str
    token: str


def saved() -> dict[str, Login]:
    path = Path(Home().logins)
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Login])
    except FileNotFoundError:
        return {}
    except (OSError, msgspec.DecodeError) as error:
        raise PackhorseError(f"Cannot read {path}: {error}. Remove it, and log in again.") from None


def save(address: str, login: Login | None) -> None:
    """With None, forget the login for that head."""
    logins = {other: kept for other, kept in saved().items() if other != address}
    os.makedirs(Home().root, 0o700, exist_ok=True)
    write_private(Path(Home().logins), msgspec.json.encode(logins | ({address: login} if login else {})))


def log_in(head: str, token: str) -> tuple[str, Identity]:
    """Check a token with its head, and save it."""
    address = _address(head)
    with closing(Client(endpoints.RemoteEndpoint(address, token))) as client:
        identity = client.identity()
    save(endpoints.show_address(address), Login(identity.user, token.strip()))
    return endpoints.show_address(address), identity


def log_out(head: str | None) -> str:
    address = endpoints.show_address(_address(head)) if head else next(reversed(saved()), "")
    if address not in saved():
        raise NotFound(f"There is no saved login{f' for {address}' if address else ''}.")
    save(address, None)
    return address


def _address(head: str) -> tuple[str, int]:
    return endpoints.remote_address(head) or (head.strip().lower() or "localhost", endpoints.DEFAULT_PORT)

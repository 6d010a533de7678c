"""Who is calling. A personal cluster serves its owner alone, known by the socket's peer or by a token."""

import base64
import hashlib
import os
import secrets
import socket
import struct
import time
from contextlib import suppress

from aiohttp import web

from packhorse.model.errors import NotAllowed
from packhorse.store import queries, writes
from packhorse.store.threads import Store


class Unauthenticated(NotAllowed):
    status = 401


class Gate:
    def __init__(self, store: Store, owner: str) -> None:
        self._store, self._owner = store, owner

    async def identify(self, request: web.Request) -> str:
        if self.is_local_owner(request):
            return self._owner
        token = _token(request.headers.get("Authorization", ""))
        if token and (user := await self._store.read(queries.token_user, _digest(token))):
            return user
        raise Unauthenticated("This needs a valid token. `packhorse token create USER` makes one on the head.")

    def is_local_owner(self, request: web.Request) -> bool:
        peer = request.get_extra_info("socket")
        if peer is None or peer.family != socket.AF_UNIX:
            return False
        _, uid, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return uid in (os.getuid(), 0)

    def check_account(self, name: str) -> None:
        """Refuse to act as anyone but the owner. `DOMAIN\\user` counts as `user`."""
        if name and name.rpartition("\\")[2].lower() != self._owner.lower():
            raise NotAllowed(f"A personal cluster serves only its owner, {self._owner}, and not {name}.")

    async def create_token(self, user: str) -> str:
        self.check_account(user)
        token = "ph_" + secrets.token_urlsafe(32)
        await self._store.write(writes.add_token, _digest(token), self._owner, time.time())
        return token


def _token(authorization: str) -> str:
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip()
    if scheme.lower() == "basic":  # The token stands in the place of the password.
        with suppress(ValueError):
            return base64.b64decode(credentials).decode().partition(":")[2]
    return ""


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()

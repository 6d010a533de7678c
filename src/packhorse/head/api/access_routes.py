"""Logging in, tokens, joining, and the audit trail."""

import time
from datetime import UTC, datetime

from packhorse.head.api.routing import Call, route
from packhorse.head.auth.permissions import Access, is_administrator
from packhorse.model import api
from packhorse.model.api import Receipt, Token
from packhorse.model.errors import NotAllowed, NotFound, WrongState
from packhorse.model.protocol.messages import PROTOCOL_VERSION
from packhorse.model.spec.states import Role, TokenKind
from packhorse.store import access

USER_TOKEN_SECONDS = 90 * 86_400
JOIN_TOKEN_SECONDS = 3600


@route("GET", "/health", Access.PUBLIC)
async def get_health(call: Call) -> api.Health:
    """Answers anyone. Clients check the authority against their token's pin before they send that token."""
    head = call.context.head
    await head.store.confirm()  # Whoever has a list of heads goes to the one that answers this.
    return api.Health(
        PROTOCOL_VERSION, datetime.now(UTC), call.context.callers.authority, head.problem, head.store.term
    )


@route("GET", "/login", Access.CALLER)
async def log_in(call: Call) -> api.Identity:
    """Check a credential, and say whose it is."""
    return api.Identity(call.user, call.caller.role if call.caller.job_id is None else Role.USER)


@route("POST", "/tokens", Access.USER)
async def create_token(call: Call, body: api.NewToken) -> Token:
    """Make a token for calls over HTTPS. Only its hash is kept."""
    user, _ = await call.context.callers.account(body.user or call.user)
    if user != call.user and not is_administrator(call.caller):
        raise NotAllowed(f"Only an administrator may make a token for another user, such as {user}.")
    return Token(await call.context.callers.issue(TokenKind.USER, user, body.seconds or USER_TOKEN_SECONDS))


@route("GET", "/tokens", Access.USER)
async def list_tokens(call: Call) -> list[api.TokenInfo]:
    """The caller's tokens; for an administrator, every token and node credential."""
    return await call.context.head.store.read(access.tokens, None if is_administrator(call.caller) else call.user)


@route("PATCH", "/tokens/{token_id}", Access.USER)
async def expire_token(call: Call, token_id: str, body: api.TokenExpiry) -> Receipt:
    """Bring a token's expiry forward."""
    if _own_token(call, token_id).kind is TokenKind.NODE:
        raise WrongState("A node's credential does not expire. Revoke it, or remove the node.")
    await call.context.callers.expire(token_id, time.time() + body.seconds)
    return Receipt()


@route("DELETE", "/tokens/{token_id}", Access.USER)
async def revoke_token(call: Call, token_id: str) -> Receipt:
    """Delete a token. A node whose credential it is loses its link."""
    token = _own_token(call, token_id)
    await call.context.callers.revoke(token_id)
    if token.kind is TokenKind.NODE and (link := call.context.head.links.get(token.user)):
        link.drop()
    return Receipt()


@route("POST", "/join-tokens", Access.ADMINISTRATOR)
async def create_join_token(call: Call, body: api.NewJoinToken) -> Token:
    """Make a token that admits nodes."""
    if call.context.callers.sole_user:
        raise WrongState("No other machine can join a personal cluster. `packhorse head` sets up one that they can.")
    return Token(await call.context.callers.issue(TokenKind.JOIN, call.user, body.seconds or JOIN_TOKEN_SECONDS))


@route("POST", "/join", Access.JOIN, internal=True)
async def join(call: Call, body: api.Join) -> Token:
    """Trade a join token for a credential that lets one node speak for itself."""
    if body.version != PROTOCOL_VERSION:
        raise WrongState(f"The node speaks version {body.version} of the protocol, and the head {PROTOCOL_VERSION}.")
    return Token(await call.context.callers.issue(TokenKind.NODE, body.name, None))


@route("GET", "/audit", Access.ADMINISTRATOR)
async def list_audit(call: Call, query: api.Page) -> list[api.AuditEntry]:
    """Administrative requests, oldest first."""
    return await call.context.head.store.read(access.actions, query)


def _own_token(call: Call, token_id: str) -> access.TokenRecord:
    token = call.context.head.store.look_up(access.token, token_id)
    if token and (is_administrator(call.caller) or (token.kind, token.user) == (TokenKind.USER, call.user)):
        return token
    raise NotFound(f"You have no token with the id {token_id}.")

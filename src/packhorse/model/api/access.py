"""Tokens, joining, and the audit trail."""

from datetime import datetime

from msgspec import Struct

from packhorse.model.api.common import Request
from packhorse.model.spec.states import Role, TokenKind
from packhorse.model.spec.values import Count, Duration, Name, NodeName, Seconds


class NewToken(Request, kw_only=True):
    """A token for `user`, by default the caller, that lasts `seconds`, by default 90 days."""

    user: Name = ""
    seconds: Duration | None = None


class NewJoinToken(Request, kw_only=True):
    """A token that admits any number of nodes for `seconds`, by default an hour."""

    seconds: Duration | None = None


class TokenExpiry(Request, kw_only=True):
    """Makes a token expire after `seconds`, unless it would do so sooner."""

    seconds: Seconds = 0


class Join(Request, kw_only=True):
    name: NodeName
    version: Count


class Token(Struct):
    token: str


class TokenInfo(Struct):
    id: str
    kind: TokenKind
    user: str
    create_time: datetime
    expire_time: datetime | None


class Identity(Struct):
    user: str
    role: Role


class AuditEntry(Struct):
    id: int
    time: datetime
    user: str
    action: str

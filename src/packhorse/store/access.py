"""Tokens and the audit trail. The scheduler knows of neither."""

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, bindparam, delete, func, insert, select, update

from packhorse.model import api
from packhorse.model.errors import LimitReached, WrongState
from packhorse.model.spec.states import TokenKind
from packhorse.store import schema
from packhorse.store.prepared import Selection
from packhorse.store.queries import moment

MAX_TOKENS_PER_USER = 1000
MAX_REFUSALS = 100
"""Kept for each user."""
MAX_DAILY_ACTIONS = 2000
"""Of a user who is neither an operator nor an administrator."""
_PURGE_ROWS = 2000

_token, _entry = schema.tokens.c, schema.audit.c
_ONE_TOKEN = Selection(select(schema.tokens).where(_token.id == bindparam("id")))


class TokenRecord(Struct):
    id: str
    digest: str
    kind: TokenKind
    user: str
    create_time: float
    expire_time: float | None


def token(connection: Connection, token_id: str) -> TokenRecord | None:
    row = _ONE_TOKEN.first(connection, id=token_id)
    return schema.from_row(TokenRecord, row) if row else None


def tokens(connection: Connection, user: str | None) -> list[api.TokenInfo]:
    """One user's tokens, or with None all of them."""
    query = select(schema.tokens).order_by(_token.create_time)
    rows = connection.execute(query.where(_token.user == user, _token.kind == TokenKind.USER) if user else query)
    return [api.TokenInfo(row.id, row.kind, row.user, moment(row.create_time), moment(row.expire_time)) for row in rows]


def add_token(connection: Connection, record: TokenRecord) -> None:
    peers = (_token.user == record.user) & (_token.kind == record.kind)
    connection.execute(delete(schema.tokens).where(peers, _token.expire_time < record.create_time - 7 * 86_400))
    count = connection.scalar(select(func.count()).where(peers)) or 0
    if record.kind is TokenKind.NODE and count:
        raise WrongState(
            f"A node named {record.user} has already joined. Choose another --name, "
            f"or run `packhorse node remove {record.user}` on the head."
        )
    if count >= MAX_TOKENS_PER_USER:
        raise LimitReached(f"{record.user} has {MAX_TOKENS_PER_USER:,} tokens, which is the limit. Revoke some.")
    connection.execute(insert(schema.tokens), asdict(record))


def expire_token(connection: Connection, token_id: str, when: float) -> None:
    later = _token.expire_time.is_(None) | (_token.expire_time > when)
    connection.execute(update(schema.tokens).where(_token.id == token_id, later).values(expire_time=when))


def revoke_token(connection: Connection, token_id: str) -> None:
    connection.execute(delete(schema.tokens).where(_token.id == token_id))


def revoke_all(connection: Connection) -> None:
    connection.execute(delete(schema.tokens))


def node_token_id(connection: Connection, name: str) -> str | None:
    return connection.scalars(select(_token.id).filter_by(user=name, kind=TokenKind.NODE)).first()


def revoke_node(connection: Connection, name: str) -> None:
    connection.execute(delete(schema.tokens).filter_by(user=name, kind=TokenKind.NODE))


def record_action(connection: Connection, now: float, user: str, action: str, rationed: bool = False) -> int:
    """Returns the entry's id."""
    if rationed:
        today = select(func.count()).where(_entry.user == user, ~_entry.refused, _entry.time > now - 86_400)
        if (connection.scalar(today) or 0) >= MAX_DAILY_ACTIONS:
            raise LimitReached(f"{user} has made {MAX_DAILY_ACTIONS:,} audited requests in a day, which is the limit.")
    key = connection.execute(insert(schema.audit), {"time": now, "user": user, "action": action}).inserted_primary_key
    assert key
    return int(key[0])


def record_refusal(connection: Connection, now: float, user: str, text: str, request_id: int) -> None:
    """What was refused has changed nothing, so it alone can be pushed out, and only by its own kind."""
    own_id = record_action(connection, now, user, text)
    connection.execute(update(schema.audit).where(_entry.id.in_([request_id, own_id])).values(refused=True))
    newest_first = _entry.time.desc(), _entry.id.desc()
    surplus = select(_entry.id).where(_entry.user == user, _entry.refused).order_by(*newest_first)
    connection.execute(delete(schema.audit).where(_entry.id.in_(surplus.offset(2 * MAX_REFUSALS))))


def purge_actions(connection: Connection, before: float) -> bool:
    """True if there may be more. The newest entry stays, or SQLite would give out its id again."""
    oldest = select(_entry.id).order_by(_entry.id).limit(_PURGE_ROWS)
    newest = select(func.max(_entry.id)).scalar_subquery()
    doomed = delete(schema.audit).where(_entry.id.in_(oldest), _entry.time < before, _entry.id < newest)
    return connection.execute(doomed).rowcount == _PURGE_ROWS


def has_old_actions(connection: Connection, before: float) -> bool:
    oldest = connection.scalars(select(_entry.time).order_by(_entry.id).limit(2)).all()
    return len(oldest) == 2 and oldest[0] < before


def actions(connection: Connection, page: api.Page) -> list[api.AuditEntry]:
    query = select(schema.audit).where(_entry.id > page.after).order_by(_entry.id).limit(page.limit)
    return [api.AuditEntry(row.id, moment(row.time), row.user, row.action) for row in connection.execute(query)]
